"""Secrets that their own format or position identifies, so that they need no name."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from launchpad.redaction.values import is_placeholder, looks_random

type Span = tuple[int, int]


class _Rule(NamedTuple):
    hints: tuple[str, ...]
    """The pattern is compiled and run only for a text that contains one of these."""
    pattern: str
    """Each group that matches is a secret."""
    must_look_random: bool = False


def _prefix_rule(prefixes: str, body: str, *, must_look_random: bool = False) -> _Rule:
    alternatives = "|".join(map(re.escape, prefixes.split()))
    pattern = rf"(?<![A-Za-z0-9])((?:{alternatives}){body})"
    return _Rule(tuple(prefixes.split()), pattern, must_look_random)


_PROVIDER_RULES = (
    _prefix_rule("hf_ api_org_ gsk_ r8_ npm_ pplx- pul- pnu_", "[A-Za-z0-9]{30,}"),
    _prefix_rule(
        "hf_ ghp_ gho_ ghu_ ghs_ ghr_ dapi dop_v1_", "[A-Za-z0-9]{20,}", must_look_random=True
    ),
    _prefix_rule(
        "github_pat_ glpat- gldt- glrt- glptt- glcbt- glsa_ dckr_pat_ "
        "xoxa- xoxb- xoxe- xoxp- xoxr- xoxs- pypi-AgE AIza ya29. GOCSPX- "
        "sk_live_ rk_live_ lsv2_pt_ lsv2_sk_ sntrys_ sntryu_ ops_eyJ AGE-SECRET-KEY- sha256~",
        r"[\w.-]{15,}[\w-]",
    ),
    _prefix_rule(
        "sk- xai- tvly- KGAT_ glc_ wandb_v1_ nvapi- xapp- hvs. hvb.",
        r"[\w-]{20,}",
        must_look_random=True,
    ),
    _prefix_rule("AKIA ASIA", r"[A-Z0-9]{16}\b"),
    _Rule(("eyJ",), r"(?<![\w-])(eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*)"),  # a JSON web token
)
_PRIVATE_KEY_RULES = (
    _Rule(
        ("PRIVATE KEY",),
        r"(-----BEGIN [A-Z ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
        r"(?:\s|\\[nr]|[\w+/=:,]|-(?!----)){16,}+(?:-----END [A-Z ]{0,47}-----)?)",
    ),
    _Rule(  # the end of a key, at the start of a log's tail
        ("PRIVATE KEY",),
        r"\A((?:[A-Za-z0-9+/]{60,76}={0,2}\n)+(?:[A-Za-z0-9+/=]{0,76}\n)?"
        r"-----END [A-Z ]{0,47}-----)",
    ),
)
# user:password@, but not host:port/path@revision or image:tag@sha256:digest.
_URL_PASSWORD_RULE = _Rule(
    ("://",),
    r"""://([^/@\s:"'<]{0,256}:(?!\d{1,5}[/?#]|\$[{(A-Z_]|\{\w*\}@|\*+@)"""
    r"""([^\s@"]{1,256}(?:@[^\s@/"',]{1,256}){0,4}))@(?!sha256:)""",
)
_URL_RULES = (
    _URL_PASSWORD_RULE,
    _Rule(("://",), r"""https?://([^/@\s:"'<]{16,256})@"""),  # a token as the user
    _Rule(
        ("?", "&"),
        r"""(?i)[?&](?:[\w-]{0,20}(?:signature|credential)=|sig=|(?:key|code)=(?=[^&\s]{16}))"""
        r"""([^&\s"']+)""",
    ),
    _Rule(
        ("hooks.", "/webhook", "api.telegram.org"),
        r"(?:hooks\.slack\.com/(?:services|workflows|triggers)/|discord(?:app)?\.com/api/webhooks/"
        r"|\.webhook\.office\.com/webhookb2/)([\w/@-]+)|api\.telegram\.org/bot(\d+:[\w-]+)",
    ),
)
_HEADER_RULES = (
    _Rule(
        ("uthorization", "UTHORIZATION"),
        r"""(?i)authorization\\?["']?[:=] ?\\?["']?(?:basic|bearer|token|api-?key) ([^\s"'\\]+)""",
    ),
    _Rule(("earer ",), r"(?i)\bbearer ([\w.~+/=-]{16,})", must_look_random=True),
    _Rule(("ookie: ",), r"""\b[Cc]ookie: ([\w-]+=[^\n"']+)"""),
)
_ARGUMENT = r"""["']?([^\s"'-][^\s"';]*)"""
COMMAND_RULES = (
    _Rule(
        (" login ",),
        r"\b(?:wandb|swanlab) login +(?:--\S+ +){0,3}" + _ARGUMENT,
        must_look_random=True,
    ),
    _Rule((" login ", "sshpass"), r"\b(?:docker login .{0,200}?|sshpass )-p *" + _ARGUMENT),
    _Rule(
        ("-u ", "--user"), r"""\bcurl .{0,200}?(?:-u|--user)[ =]["']?[^\s:]{1,100}:""" + _ARGUMENT
    ),
    _Rule(
        ("configure set ",), r"configure set \w*(?:secret_access_key|session_token) " + _ARGUMENT
    ),
)
"""These span several arguments of a command."""
CREDENTIAL_RULES = (_PRIVATE_KEY_RULES[0], *_PROVIDER_RULES, _URL_PASSWORD_RULE)
"""These are reliable enough to classify a file."""
ALL_RULES = (*_PROVIDER_RULES, *_PRIVATE_KEY_RULES, *_URL_RULES, *_HEADER_RULES, *COMMAND_RULES)

_compile_pattern = cache(re.compile)


def find_formatted_secrets(text: str, rules: tuple[_Rule, ...] = ALL_RULES) -> Iterator[Span]:
    for hints, pattern, must_look_random in rules:
        if not any(map(text.__contains__, hints)):
            continue
        for match in _compile_pattern(pattern).finditer(text):
            for group, value in enumerate(match.groups(), start=1):
                if not value or is_placeholder(value):
                    continue
                if not must_look_random or looks_random(value):
                    yield match.span(group)
