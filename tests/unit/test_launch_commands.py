"""What a shell, Docker and a script would start. None of this needs vLLM."""

import subprocess

import pytest
import yaml

from drafting.errors import PacelineError
from serve.cli.init import init
from serve.config.from_vllm import convert, servers
from serve.config.from_vllm.launch import find_launch


@pytest.fixture(autouse=True)
def _without_vllm(monkeypatch, tmp_path):
    """As on a laptop. tests/engine/test_converting.py has vLLM's parser."""
    monkeypatch.setattr(servers, "installed_vllm", lambda: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def converted(command):
    text, notes = convert(command, None)
    document = yaml.safe_load(text)
    (app,) = document["applications"]
    env = app.get("runtime_env", {}).get("env_vars", {})
    return app["args"]["target"], env, document["http_options"], "\n".join(notes)


@pytest.mark.parametrize(
    "script",
    [
        "M=o/m\nvllm serve $M",
        'export A=1 "B=2 3"; C=4\nD=5 vllm serve "${A}x" $B "$B" ${C}',
        "A=1; export A; A=2; B=3; export B; unset B; vllm serve m",
        "set -a; A=1; set +a; B=2; vllm serve m",
        'A=; vllm serve ${A:-m} ${A-no} "${B:-a b}" ${B:-"c d"} ${B:-e f} ${A:+no} "$A" $A',
        ': "${A:=7}"; B=1; vllm serve "$A" ${B:+--seed "$B"} ${B:?needed}',
        """K=3; vllm serve m -sc '{"k": '$K'}' "{\\"k\\": $K}" '$K' \\$K "\\n" a#b""",
        'A=(--x "a b" # it\'s\n --y)\nA+=(1); E=(); vllm serve "${A[@]}" "${E[@]}" ${A[@]} "$@"',
        'A="--x 1"; A+=" --y"; A="$A 2"; vllm serve ~/m $A "$HOME" x\\\ny',
        "A=1; A=2 B=$A vllm serve $A 2>/dev/null </dev/null | cat",
        'C="vllm serve m --seed 1"; $C',
        """J='{"a": 1}'; C="vllm serve m -sc '$J'"; eval "$C" """,
        """export A=1; B=2; bash -c "C=3 vllm serve \\$A $B '{\\"a\\": 1}'" """,
        "cat <<E >/dev/null\nvllm serve isn't here\nE\ntrue && vllm serve m # --no\ntrue",
        "main() {\n local M=m\n if true; then A=1; vllm serve $M $A; fi\n}\nmain",
        "N=1; go() { vllm serve m -tp $N; }; other() { N=3; }; N=2; go",
        'function go {\n M=$1; shift; vllm serve $M "$@" "${@:2}"; }\nA=1 go m "a b" c',
        'f()\n{ local N=2; { M=m; }; }\nN=1; B=2 f x; vllm serve $M $N ${1:-none} "$@"',
        'set -- m --seed 1; A=(--x --y); bash -c "vllm serve $* ${A[*]}"',
        'M=o/m; N=3; vllm serve $M ${M##*/} "$(basename "$M")" $((2 * N)) $(($N-1))',
        'Q=fp8; if [ "$Q" = int4 ]; then K=1; elif [[ $Q == "fp8" ]]; then K=2; export A=1\n'
        "else K=3; export B=1; fi; vllm serve m $K",
        'N=0; E=(); if [ "$N" -gt 0 ] || [ -n "${X:-}" ]; then E+=(-n $N); fi; vllm serve m $E',
        'E=1; [ $E != 0 ] && F=a || F=b; [ -z "$E" ] && G=c || G=d; vllm serve m $F $G',
        "A=1; B=1; [ $A = 2 ] && { A=3; B=3; }; [ $A = 2 ] && A=4 && B=4; vllm serve m $A $B",
        "P=1; while [[ $# -gt 0 ]]; do case $1 in -p) P=$2;; esac; shift; done; vllm serve m $P",
        "M=b; if [ $M = a ]; then vllm serve a; else vllm serve b; fi",
        "if [ a = a ]; then if [ a = b ]; then N=1; else N=2; fi; else N=3; fi; vllm serve m $N",
    ],
)
def test_words_and_variables_are_those_that_bash_gives(script, tmp_path):
    program = tmp_path / "vllm"
    program.write_text(
        '#!/bin/sh\nshift; printf "%s\\0" "$@"; echo; env | grep "^[A-Z]=" || true\n'
    )
    program.chmod(0o755)
    environ = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": str(tmp_path)}
    printed = subprocess.check_output(["bash", "-c", script], env=environ, text=True)
    words, _, variables = printed.rpartition("\0\n")
    launch = find_launch(script)
    assert launch.words == words.split("\0")
    assert launch.env == dict(line.split("=", 1) for line in variables.splitlines())


@pytest.mark.parametrize(
    "command",
    [
        "```bash\n$ A=1 vllm serve o/m -tp 2\n```",
        "A=1 \\ vllm serve o/m \\ -tp 2",
        "A=1 \\  \nvllm serve o/m \\ # why\n  # --seed 1 \\\n  -tp 2 `# two` \\\n",
        "\ufeffexport A=1\r\n\r\nvllm\xa0serve o/m\r\n  -tp 2\r\n",
        "echo vllm serve x; grep 'vllm serve' log\nsudo env A=1 nohup bin/vllm serve o/m -tp 2 &",
        "A=1 python3 -m vllm.entrypoints.openai.api_server --model o/m --tensor-parallel 2",
        "docker run --rm -it --device /dev/kfd -e A=1 vllm/vllm-openai-rocm:latest o/m -tp 2",
        "sudo podman run --env=A=1 docker.io/vllm/vllm-openai@sha256:00 -tp 2 --model o/m",
        "docker container run -itdeA=1 registry.test:5000/vllm-openai-rocm --model=o/m -tp 2",
        "export A=1 B=2; docker run --env A --init --group-add $(id -g) vllm-openai o/m -tp 2",
        'I=vllm/vllm-openai; docker run -e "A=1" -v $CACHE:/root/.cache $I o/m -tp 2',
        "docker run -e A=1 $IMAGE --model o/m -tp 2",
        "docker run -e A=1 vllm/vllm-openai-rocm:$TAG o/m -tp 2",
        "cat > go.sh <<'E'\n#!/bin/sh\nexport A=1\nvllm serve o/m -tp 2\nE\nchmod +x go.sh",
        'if [ "${1:-}" = start ]; then export A=1; vllm serve o/m -tp 2; fi',
        "docker run -e A=1 --entrypoint vllm any serve o/m -tp 2",
        """podman run -e A=1 --entrypoint '["vllm", "serve"]' any o/m -tp 2""",
        'docker run -e A=1 --entrypoint "" any vllm serve o/m -tp 2',
        "docker run -e A=1 --entrypoint bash vllm-openai -lc 'pip list; vllm serve o/m -tp 2'",
        "docker run -e B=2 redis\ndocker run -it -e A=1 rocm/vllm\nvllm serve o/m -tp 2",
        "docker run -d --name c -e A=1 any sleep inf\ndocker exec -it c vllm serve o/m -tp 2",
        """ssh node 'tmux new -d "A=1 vllm serve o/m -tp 2"'""",
        '[Service]\nEnvironment="A=1"\nExecStart=/opt/bin/vllm serve o/m \\\n -tp 2',
        "FROM any\nENV A=1\nCMD vllm serve o/m -tp 2",
        "never_called() { again; A=1 vllm serve o/m -tp 2; }; again() { again; }",
    ],
)
def test_the_forms_that_guides_print_all_mean_the_same(command):
    target, env, _, _ = converted(command)
    assert (target["model"], target["tensor_parallel_size"]) == ("o/m", 2)
    assert (target["engine_args"], env) == ({}, {"A": "1"})


def test_a_containers_paths_port_and_variables_become_the_hosts(tmp_path):
    (tmp_path / "vars").write_text("\ufeff# all\r\nA=file\r\nB= 'b'\r\n\r\nHF_TOKEN=secret\r\n")
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/o.yaml").write_text("download-dir: /models/cache\n")
    target, env, http, notes = converted(
        "docker run -e A=flag --env-file vars -e C -e HF_HOME=/hf -p 127.0.0.2:9000:8001 -p 1:2 "
        "-v /srv/weights/:/models:ro -v $(pwd)/conf:/conf -v volume:/models2 "
        "--mount type=bind,source=$HOME/hf,target=/hf vllm/vllm-openai-cpu /models/m --port 8001 "
        "--host 0.0.0.0 --config /conf/o.yaml --tokenizer /models2/t --lora-modules a=/models/a"
    )
    assert (target["model"], target["accelerator"]) == ("/srv/weights/m", "cpu")
    assert target["engine_args"] == {
        "download_dir": "/srv/weights/cache",
        "tokenizer": "/models2/t",
        "lora_modules": "a=/srv/weights/a",
        "served_model_name": "/models/m",
    }
    assert env == {"A": "flag", "B": " 'b'", "HF_HOME": f"{tmp_path}/hf"}
    assert http == {"host": "127.0.0.2", "port": 9000}
    assert "C has no value" in notes
    assert "/srv/weights/m is not on this machine" in notes


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("VLLM_X=1\nvllm serve m", "VLLM_X is left out, since it is not exported"),
        ("export VLLM_X=1; docker run vllm-openai m", "VLLM_X is left out"),
        ("HF_TOKEN=$(cat t) vllm serve m --api-key $KEY secret", "set VLLM_API_KEY"),
        ("docker run -e HF_TOKEN=<your token> vllm-openai m", "HF_TOKEN is left out"),
        ("HTTP_PROXY=http://me:secret@proxy vllm serve m", "HTTP_PROXY is left out"),
        ("export PATH=/opt:$PATH; vllm serve m", "PATH is left out"),
        ("export LD_LIBRARY_PATH=/opt:${LD_LIBRARY_PATH:-}; vllm serve m", "_PATH is left out"),
        ("export PATH=/opt${PATH:+:$PATH}; vllm serve m", "PATH is left out"),
        ("docker run -v /hf:/root/.cache/huggingface vllm-openai m", "in /hf; to use them"),
        ("docker run --env-file none vllm-openai m", "--env-file are left out: cannot read none"),
        ("docker run -e no_proxy=$no_proxy vllm-openai m", "no_proxy is left out"),
        ("GPU_DEVICE_ORDINAL=0,1 vllm serve m", "Ray gives each replica its GPUs"),
        ("VLLM_HOST_IP=$(hostname -i) vllm serve m", "each node has its own"),
        ("docker run -v /p.py:/lib/site-packages/v/p.py vllm-openai m", "mount over /lib/site"),
        ("EnvironmentFile=/etc/v\nExecStart=vllm serve m", "EnvironmentFile is left out"),
        ("source site.sh; vllm serve m", "sources site.sh"),
        ("vllm serve m --master-addr $HEAD", "master_addr is left out"),
        ("vllm serve m &\nvllm serve n", "only the first server"),
        ("vllm serve m --swap-space 4", "not installed"),
    ],
)
def test_what_is_left_out_is_told(command, told):
    target, env, _, notes = converted(command)
    assert (target["model"], target["engine_args"], env) == ("m", {}, {})
    assert told in notes
    assert "secret" not in notes


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("""vllm serve m -sc '{"model": "'$D'"}'""", r"\$D is a shell variable"),
        (
            """vllm serve m -sc "{\\"num_speculative_tokens\\": ${K}}" """,
            r"\$K is a shell variable",
        ),
        ("""D=d; vllm serve m -sc '{"model": "$D"}'""", r"\$D .* single quotes"),
        ("""K=1; vllm serve m -sc '{"num_speculative_tokens": $K}'""", r"\$K .* single quotes"),
        ("M=m vllm serve $M", r"\$M is a shell variable"),
        ("A=$B; vllm serve $A --seed $C", r"\$B is a shell variable(.|\n)*\$C is"),
        ("export A=$B; vllm serve m", r"\$B is a shell variable"),
        ("vllm serve $1", r"\$1 is a shell variable"),
        ("M=$(touch ran); vllm serve $M", r"\$\(touch ran\) .* nothing is run"),
        ("vllm serve `touch ran`", "nothing is run"),
        ("vllm serve <model>", "<model> is a placeholder"),
        ("vllm serve <modèle: 8B, say> --port 1", "<modèle: 8B, say> is a placeholder"),
        ("vllm serve </path/to/it> --port 1", "</path/to/it> is a placeholder"),
        ("vllm serve ... --seed 1", "is a placeholder"),
        ("vllm serve {model}", "is a placeholder"),
        ("vllm serve m --seed $((N + 1))", "only a shell can work out"),
        ("vllm serve m \u2013seed 1", "retype its dashes"),
        ("vllm serve o/m-speculator.eagle3", "named as a speculators checkpoint"),
        ("config = LLMConfig()", "write its LLMConfig's keys as YAML"),
        ("".join(f"f{n}() {{ f{n + 1}; f{n + 1}; }}\n" for n in range(40)), "too often"),
        ("N=1; if [ $X ]; then N=2; fi; vllm serve m -tp $N", r"\$N .* a condition"),
        ("N=1; [ $X ] && N=2; vllm serve m -tp $N", r"\$N .* a condition"),
        ("N=1; if ls x && [ a = a ]; then N=2; fi; vllm serve m -tp $N", r"\$N .* a condition"),
        ("N=1; if ! [ a = a ]; then N=2; fi; vllm serve m -tp $N", r"\$N .* a condition"),
        ("N=1; if [[ ab == a* ]]; then N=2; fi; vllm serve m -tp $N", r"\$N .* a condition"),
        ("if ls x; then N=1; elif [ a = a ]; then N=2; fi; vllm serve m -tp $N", "a condition"),
        ("N=1; [ -d x ] && { true; N=2; }; vllm serve m -tp $N", r"\$N .* a condition"),
        ("docker run own-image m --seed 1", "write `vllm serve MODEL` and its options after"),
        ("for N in 1 2; do vllm serve m -tp $N; done", r"\$N .* a loop"),
        ("docker run $OPTIONS -e A=1 any vllm serve m", r"\$OPTIONS is a shell variable"),
        ("docker run -v $DIR:/m vllm-openai /m/x", r"\$DIR is a shell variable"),
        ("docker run vllm-openai bash", "no `vllm serve`"),
        ("vllm serve m --headless", "first node"),
        ("vllm serve m --port http", "port is 'http'"),
        ("vllm serve m --config none.yaml", "cannot read none.yaml"),
        ("vllm serve m --config", "--config once"),
        ("start.sh", "cannot read start.sh"),
        ("A=aaaaaaaa;" + "A=$A$A$A$A;" * 40, "beyond 1 MiB"),
        ("A=(a a);" + 'A=("${A[@]}" "${A[@]}");' * 40, "more than 10000 words"),
        ("vllm serve " + "$(" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:40],
)
def test_what_only_a_shell_could_tell_is_refused_by_name(command, told, tmp_path):
    with pytest.raises(PacelineError, match=told):
        convert(command, None)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        "HFTOKEN=sesame MY_APIKEY=sesame DB_PASS=sesame U=https://sesame@host vllm serve m",
        f"ANY=hf_{'sesame' * 6} vllm serve m --otlp-traces-endpoint grpc://me:sesame@host",
        """vllm serve m --model-loader-extra-config '{"s3": [{"secret_access_key": "sesame"}]}'""",
        "applications:\n- args: {llm_configs: [model_loading_config: {model_id: m}]}\n"
        "  runtime_env: {working_dir: 'https://me:sesame@host/a.zip'}\n"
        "- {name: b, import_path: 'b:b', runtime_env: {env_vars: {HF_TOKEN: sesame}}}",
    ],
)
def test_no_secret_reaches_the_config_or_a_note(text):
    config, notes = convert(text, None)
    assert "sesame" not in config + str(notes)
    assert "left out, since Ray logs configs" in str(notes)


def test_no_secret_reaches_an_error():
    with pytest.raises(PacelineError, match="nothing is run") as refusal:
        convert("vllm serve $(curl https://me:sesame@host)", None)
    assert "sesame" not in str(refusal.value)


def test_what_only_resembles_a_secret_stays():
    target, env, _, _ = converted(
        "TIKTOKEN_CACHE=/t A_TOKEN_LIMIT=8 "
        """vllm serve s3://anonymous@b/m --hf-overrides '{"eos_token": "e"}'"""
    )
    assert target["model"] == "s3://anonymous@b/m"
    assert env == {"TIKTOKEN_CACHE": "/t", "A_TOKEN_LIMIT": "8"}
    assert target["engine_args"] == {"hf_overrides": {"eos_token": "e"}}


def test_a_setting_that_the_accelerator_lacks_is_told_with_its_line():
    command = "vllm serve m --attention-backend FLASHINFER"
    text, notes = convert(command, None)
    (line,) = (n for n, line in enumerate(text.splitlines(), 1) if "FLASHINFER" in line)
    assert f"refuses this here: line {line}: target.engine_args.attention_backend" in str(notes)
    assert "refuses" not in str(convert(command, "H100")[1])


def test_a_script_is_read_from_its_file_with_the_options_beside_it(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/o.yaml").write_text("model: o/m\nseed: 1\nmax-num-seqs: 8\n", "utf-16")
    (tmp_path / "job/start").write_bytes(b"#!/bin/sh\r\nvllm serve --config=o.yaml --seed 2\r\n")
    assert converted("job/start")[0]["engine_args"] == {"seed": 2, "max_num_seqs": 8}
    assert converted("job/o.yaml")[0]["engine_args"] == {"seed": 1, "max_num_seqs": 8}
    assert converted("model: m\nseed: 4")[0]["engine_args"] == {"seed": 4}
    written = "S=3\ncat > o.yaml <<EOF\nseed: $S\nEOF\nvllm serve m --config ./o.yaml"
    assert converted(written)[0]["engine_args"] == {"seed": 3}


def test_the_file_of_options_is_the_one_that_the_running_branch_writes():
    one, two = (f"cat > o.yaml <<E\nseed: {seed}\nE\n" for seed in (1, 2))
    script = f"if [ a = a ]; then {one}else {two}fi; vllm serve m --config o.yaml"
    assert converted(script)[0]["engine_args"] == {"seed": 1}


def test_an_image_built_on_vllms_serves_the_folder_mounted_as_its_model():
    assert converted("docker run -v /srv/m:/model own-vllm /model")[0]["model"] == "/srv/m"


def test_init_never_writes_over_the_file_that_it_converts(tmp_path):
    (path := tmp_path / "o.yaml").write_text("model: m")
    with pytest.raises(PacelineError, match="is the file to convert"):
        init(path, None, "o.yaml", None, force=True)
    assert path.read_text() == "model: m"
