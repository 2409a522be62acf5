"""Classifies the name of an option, variable or key by what it says about its value."""

import re
from enum import Enum, auto
from functools import lru_cache


class NameKind(Enum):
    ORDINARY = auto()  # --tokenizer, --eos-token
    AMBIGUOUS = auto()  # --key: a secret only if the value looks random
    TOKEN = auto()  # --foo-token: a secret unless the value looks like a vocabulary entry
    SECRET = auto()  # --password, HF_TOKEN
    ENDPOINT = auto()  # --webhook: a secret if the value is a URL


def _split(words: str) -> frozenset[str]:
    return frozenset(words.split())


NAME_HINT = re.compile(
    "token|secret|pass|pw|key|auth|cred|cookie|bearer|hook|notify|pat(?!h)|sas|jwt"
)
"""Occurs in the lower-case form of every name that is not ORDINARY."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_SUFFIXES = ("password", "passwd", "passphrase", "passcode", "secret", "authorization")
# These name a secret after a credential qualifier, with or without a separator: apikey, DB_PASS.
_QUALIFIED_NOUNS = ("token", "key", "pass", "pwd", "pw", "pat")
_SECRET_ALONE = _split("token pass pwd cookie bearer jwt")
_AMBIGUOUS_NOUNS = _split("auth credential credentials cred creds cookie bearer jwt sas secrets")
_CREDENTIAL_QUALIFIERS = _split(
    "access account admin anthropic api app auth aws azure bearer bot ci client comet consumer db "
    "deploy docker encryption ftp gh git github gitlab hf hub huggingface influx kaggle license "
    "master mlflow mysql neptune oauth openai pg postgres private proxy pypi rabbitmq redis "
    "refresh registry root sas secret security service session shared signing slack smtp ssh "
    "storage subscription telegram tracking user vault wandb"
)
_VOCABULARY_QUALIFIERS = _split(
    "action added assistant audio begin blank bos class cls cond decoder dist eod end eoi eos eot "
    "first global ignore image img initializer input instance last mask max min new next null num "
    "output pad padding per placeholder prefix prompt query register sep separator sos special "
    "start stop suffix target text think trigger unk unknown video vision"
)
_LOOKUP_QUALIFIERS = _split("cache commit hash idempotency job object primary pub public run sort")
_SWITCH_PREFIXES = _split("add ask disable enable has is no require skip use with without")
# After a secret noun, these name something about the secret: --token-file, API_KEY_NAME.
_METADATA_NOUNS = _split(
    "cache count dir env file hash id ids len length name path sha sock type url var version"
)


@lru_cache(maxsize=4096)
def classify_name(name: str) -> NameKind:
    """Accepts any spelling: `--hf-token`, `HF_TOKEN`, `hfToken`, `+logger.hf_token`."""
    words = [word.lower() for word in _WORD.findall(name)]
    if not words:
        return NameKind.ORDINARY
    if {"webhook", "notify"} & set(words) or words[-2:] == ["hook", "url"]:
        return NameKind.ENDPOINT
    kind = _classify_last_word(words)
    if kind in (NameKind.SECRET, NameKind.TOKEN) and words[0] in _SWITCH_PREFIXES:
        return NameKind.AMBIGUOUS  # `--use-auth-token data.csv`, but also `use_auth_token=KEY`
    if kind is NameKind.ORDINARY and words[-1] not in _METADATA_NOUNS:
        prefixes = (words[:end] for end in range(1, len(words)))  # HF_TOKEN_WRITE, API_KEY_PROD
        if any(_classify_last_word(prefix) is NameKind.SECRET for prefix in prefixes):
            return NameKind.AMBIGUOUS
    return kind


def _classify_last_word(words: list[str]) -> NameKind:
    qualifier, noun = ["", *words][-2:]
    if noun.endswith(_SECRET_SUFFIXES) or (not qualifier and noun in _SECRET_ALONE):
        return NameKind.SECRET
    if noun in ("keys", "tokens") and qualifier in ("api", "access", "auth"):
        return NameKind.SECRET
    for suffix in filter(noun.endswith, _QUALIFIED_NOUNS):
        prefix = noun.removesuffix(suffix) or qualifier
        if prefix in _CREDENTIAL_QUALIFIERS:
            return NameKind.SECRET
        if suffix == "token":
            return NameKind.ORDINARY if prefix in _VOCABULARY_QUALIFIERS else NameKind.TOKEN
        if (noun == suffix or suffix == "key") and prefix not in _LOOKUP_QUALIFIERS:
            return NameKind.AMBIGUOUS
    return NameKind.AMBIGUOUS if noun in _AMBIGUOUS_NOUNS else NameKind.ORDINARY
