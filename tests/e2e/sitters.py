"""Paceline's application without its engines, which cannot start on logical GPUs."""

import time
from unittest.mock import patch

from cluster.autoscaling import LOAD
from serve import app


class Sitter:
    def __init__(self, *_):
        pass

    def reconfigure(self, _user_config):
        pass

    def record_autoscaling_stats(self):
        return {LOAD: 1.0}


def build_slowly(args):
    time.sleep(15)
    return build(args)


def build(args):
    with (
        patch.multiple(app, Target=Sitter, Drafter=Sitter),
        patch.dict("os.environ", {app.CHECKED: "1"}),
    ):
        return app.build(args)
