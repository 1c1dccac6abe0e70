"""What one client may ask for. docs/serving.md lists these."""

BODY_BYTES = 16 << 20
QUEUE = 4096  # sequences, unless --max-queue says otherwise
N = 128
SEQUENCES = 2048  # prompts times n
STOP_STRINGS = 64
STOP_CHARACTERS = 1024
LOGPROBS = 100  # for each token
LOGPROBS_IN_ALL = 8_000_000  # an answer is held in memory
TOOLS = 512
DEPTH = 64  # of the JSON in a schema or a tool
BODY_SECONDS = 120  # to send the body
UNREAD_SECONDS = 120  # to take any of an answer that is ready
