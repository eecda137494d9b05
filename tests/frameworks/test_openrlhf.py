"""The actor of OpenRLHF, without its trainer."""

import sys

import pytest

pytest.importorskip("openrlhf")

from frameworks import SUPPORT, assert_same_results, save_model, stock_and_served


def test_the_actor_is_served(tmp_path):
    command = [sys.executable, SUPPORT / "actors.py", "openrlhf", save_model(tmp_path / "model")]
    assert_same_results(*stock_and_served(tmp_path, lambda out: [*command, out], "patch_transformers"))
