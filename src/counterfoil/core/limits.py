"""Every limit that a user can meet. docs/start/guarantees.md lists the main ones."""

KB = 1024
MB = 1024 * KB

# Room for a few images inline. It is stored with the run and again in the first checkpoints.
INPUT_BYTES = 8 * MB
# A person may have to read all of the arguments before approving them.
ARGUMENT_BYTES = 256 * KB
# Results, answers and memories are read whole. Keep larger things elsewhere and store a reference.
VALUE_BYTES = 1 * MB
# Each is a vector in the memory's row, of several kilobytes.
MEMORY_TEXTS = 1000
# Far below where Python's recursion or the checkpoint format (255) gives out.
DEPTH = 64
# Names are indexed, and PostgreSQL caps an index entry at about 2,700 bytes.
NAME_LENGTH = 200
KEY_LENGTH = 1000
REASON_LENGTH = 2000
PAGE = 1000
# A summary is one sentence, and no approval waits long for it.
SUMMARY_LENGTH = 300
SUMMARY_SECONDS = 2.0
# Metadata comes back with every item of a list, and a thread's is indexed.
METADATA_BYTES = 64 * KB
# A filter from a project's Auth is tried on every candidate of a search. LangGraph's server allows a depth of 2.
FILTER_DEPTH = 8
FILTER_TERMS = 1000
# A message of progress stays in the thread's record, and goes to every follower.
PROGRESS_BYTES = 16 * KB
# A signal says that something happened. Each that a task has had is read again whenever the task is replayed.
SIGNAL_BYTES = 256 * KB
UNUSED_SIGNALS = 1000
# Ten years. A longer wait is most likely in the wrong unit.
TIMER_DAYS = 3660
# The largest input, with room for the rest of its request.
BODY_BYTES = 10 * MB
# A policy is stored whole, and people have to be able to review it. The nodes bound what YAML aliases expand to.
POLICY_BYTES = 256 * KB
POLICY_NODES = 20_000
CONDITION_LENGTH = 2000
APPROVERS = 10
REPAIRS = 20
# Models and hashes of system prompts that a run notes. A prompt that holds the time has a new hash at each call.
PROMPTS = 1000

# Half of what the ledger keeps of any result, and already more than most models can read.
MCP_RESULT_BYTES = 512 * KB

# Takeovers in a row with no progress, after which the run itself is taken to be what kills its worker.
RECOVERIES = 4
# Refusals of one action in one run, after which asking again ends the run.
REFUSALS = 3
# The same for a model that rewords a keyless call each time: refusals in a row of that effect.
REFUSALS_IN_A_ROW = 5
# Proposals of one key in one run that another displaced, after which its calls are taken to be in a loop.
DISPLACEMENTS = 20
# Approvals of one call that replays may void by changing its arguments, after which the run fails.
REPLAY_VOIDS = 2
# The same, where it cannot be told from a loop that changes its order: granted approvals that no call came back for.
STRANDED_APPROVALS = 10
# How long a call that may repeat an earlier one waits for a sibling to claim that one, before a person is asked.
HOLD_SECONDS = 3.0
# The earlier effects that a doubtful call's approval shows. An approver needs the likeliest, not a mailing list.
ALREADY_SENT = 20
# How long the run of a served call waits for its client, once nothing else is awaited.
UNCLAIMED_SECONDS = 86400
# Sends of one effect in a row, where each is known to be safe, before the call gives up or waits.
SENDS = 5
# How long a completion is kept while no effect has its reference, and how many of those a tenant may have.
EARLY_COMPLETION_SECONDS = 3600
EARLY_COMPLETIONS = 10_000
UNDONE_TOLD = 20  # The undone effects of which a model is told.
