"""The `paceline` command."""


def main() -> None:
    from serve.cli.commands import run_command_line

    run_command_line()
