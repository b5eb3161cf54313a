import hashlib
import struct

RANDOM_SEED = -1  # asks for a new seed, as in vLLM and llama.cpp


def _hash(seed: int, choice: int, position: int) -> int:
    digest = hashlib.blake2b(struct.pack("<qqq", seed, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def choice_seed(seed: int, choice: int) -> int:
    """The seed with which a request for one answer gives this choice of a request for `n`."""
    return _hash(seed, choice, -1) >> 11 if choice else seed  # 53 bits survive a JSON double


def noise_key(seed: int, choice: int, position: int) -> int:
    """The key of the noise for the token at `position`, counted from the prompt's first."""
    return _hash(choice_seed(seed, choice), 0, position)
