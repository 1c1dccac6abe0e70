"""What one client may ask for, and what all may hold together. docs/serving.md lists these."""

from dataclasses import dataclass

HEAD_BYTES = 256 << 10  # of the URL and the headers
BODY_BYTES = 16 << 20
UPLOAD_BYTES_PER_SECOND = 256 << 20  # for all large bodies together
KEYS = 200_000  # in all of a body's objects
CONTAINERS = 200_000  # objects and arrays
VALUES = 3_000_000  # more than the token ids that fit in a body, at five digits each
N = 128
SEQUENCES = 2048  # prompts times n
STOP_STRINGS = 64
STOP_CHARACTERS = 1024
LISTED_IDS = 1 << 17  # in a field that lists them, times the sequences: the engine installs them for each
LOGPROB_IDS = 128  # in logprob_token_ids
LOGPROBS_IN_ALL = 1_500_000  # a whole answer is held in memory, as JSON
NUMBERS = 1 << 24  # in an answer with a row for each token
TOOLS = 512
DEPTH = 64  # of the JSON in a schema or a tool
TOKENIZE_BYTES = 1 << 20  # of a text for /tokenize that does not fit the context
DETOKENIZE_TOKENS = 1 << 18  # or the context, if that is longer
PICTURE_BYTES = 8 << 30  # of the processed pictures of all requests that are waiting or running
PICTURE_THREADS = 8  # that fetch, decode and process them, with some hundreds of MB each

BODY_SECONDS = 120  # to send the body, and before it the head
UNREAD_SECONDS = 120  # to take any of an answer that is ready
STALLED_SECONDS = 60  # without a step, until the engine counts as unhealthy
STALLED_AT_SHUTDOWN_SECONDS = 10  # without a step, until a server that is stopping gives up on its requests


@dataclass(frozen=True)
class SizeClass:
    """Requests compete only with those of about their own size, so that large ones cannot crowd out small ones."""

    most_bytes: int  # of one body
    held_bytes: int  # of all bodies that are being received or read, past which one of this size is refused
    threads: int  # that parse and tokenize. A tokenizer takes about 150 bytes for each byte of its text
    counting_threads: int  # for requests that only tokenize


SMALL = SizeClass(most_bytes=64 << 10, held_bytes=256 << 20, threads=32, counting_threads=4)
MEDIUM = SizeClass(most_bytes=1 << 20, held_bytes=208 << 20, threads=4, counting_threads=1)
LARGE = SizeClass(most_bytes=BODY_BYTES, held_bytes=176 << 20, threads=2, counting_threads=1)


def size_class(body_bytes: int) -> SizeClass:
    return next((each for each in (SMALL, MEDIUM) if body_bytes <= each.most_bytes), LARGE)
