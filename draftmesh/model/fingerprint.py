import hashlib


def digest_of(facts: list[object]) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
