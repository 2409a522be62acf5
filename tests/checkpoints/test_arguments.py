"""Edits of the script's arguments, and the agreement on the step of a requested save."""

import argparse
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launchpad.checkpoints.manager.save_requests import SaveRequests
from launchpad.checkpoints.resume.argument_edit import (
    apply_script_options,
    apply_template,
    quote_for_hydra,
)


@pytest.mark.parametrize(
    ("args", "template", "expected"),
    [
        ("--lr 1", "--resume {checkpoint}", "--lr 1 --resume /c"),
        ("--resume old --lr 1", "--resume {checkpoint}", "--resume /c --lr 1"),
        ("--resume=old --resume older", "--resume={checkpoint}", "--resume=/c"),
        ("--resume --lr 1", "--resume {checkpoint}", "--resume /c --lr 1"),
        ("--resume-epoch 3", "--resume {checkpoint}", "--resume-epoch 3 --resume /c"),
        ("--resume cfg.py", "--resume", "--resume cfg.py"),
        ("--load old", "--resume --load {checkpoint}", "--load /c --resume"),
        ("a -- --resume x", "--resume {checkpoint}", "a --resume /c -- --resume x"),
        ("lr=1 --multirun", "ckpt_path={checkpoint}", "lr=1 ckpt_path=/c --multirun"),
        ("+ckpt=old lr=1", "ckpt={checkpoint}", "+ckpt=/c lr=1"),
        ("resume=false", "resume=true ++t.ckpt={checkpoint}", "resume=true ++t.ckpt=/c"),
        ("--opts lr=1 --amp", "--opts load={checkpoint}", "--opts lr=1 load=/c --amp"),
        ("cfg.yaml", "{checkpoint}", "cfg.yaml /c"),
    ],
)
def test_template_replaces_an_existing_value(args, template, expected):
    assert apply_template(shlex.split(args), shlex.split(template), "/c") == tuple(expected.split())


@pytest.mark.parametrize(
    ("path", "quoted"),
    [
        ("/out/last.ckpt", "/out/last.ckpt"),
        ("/out/epoch=0-step=5.ckpt", "'/out/epoch=0-step=5.ckpt'"),
        ("/it's/a\\'b\\", r"'/it\'s/a\\\'b\\'"),
    ],
)
def test_hydra_gets_a_quoted_path(path, quoted):
    assert quote_for_hydra(path) == quoted
    assert apply_template([], ["c={checkpoint}"], path, uses_hydra=True) == (f"c={quoted}",)
    assert apply_template([], ["c={checkpoint}"], path) == (f"c={path}",)


@given(
    arguments=st.lists(
        st.sampled_from(["--resume old", "-r old", "--resume=old", "--lr 1", "--amp"])
    ),
    path=st.text(st.characters(exclude_characters="\0", codec="utf-8")).map("/".__add__),
    at_front=st.booleans(),
)
def test_parser_sees_the_path_and_its_other_options_unchanged(arguments, path, at_front):
    parser = argparse.ArgumentParser()
    parser.add_argument("--resume", "-r")
    parser.add_argument("--lr")
    parser.add_argument("--amp", action="store_true")
    args = " ".join(arguments).split()
    option = {"flags": ["--resume", "-r"], "takes": "path", "at_front": at_front}
    expected = {**vars(parser.parse_args(args)), "resume": path}
    assert vars(parser.parse_args(apply_script_options(args, [option], path))) == expected
    if "-r" not in args:  # a template does not know the option's aliases
        filled = apply_template(args, ["--resume", "{checkpoint}"], path)
        assert vars(parser.parse_args(filled)) == expected


@given(st.lists(st.integers(0, 99), min_size=1, max_size=8), st.booleans())
def test_all_ranks_get_the_highest_offer_or_none_does(offers, has_rank_died):
    requests = SaveRequests()
    request_id = requests.open_request(len(offers))["request"]
    for rank, step in enumerate(offers):
        assert requests.get_reply(request_id) == {"waiting": True}
        if has_rank_died and rank == len(offers) - 1:
            requests.cancel_request()
        requests.record_offer(rank, {"request": request_id, "call": 1, "step": step})
    requests.open_request(len(offers))
    assert requests.get_reply(request_id) == {"step": None if has_rank_died else max(offers)}


def test_ranks_in_different_training_calls_do_not_save():
    requests = SaveRequests()
    request_id = requests.open_request(2)["request"]
    for rank in range(2):
        requests.record_offer(rank, {"request": request_id, "call": rank, "step": 3})
    assert requests.get_reply(request_id) == {"step": None}
