# Every way in which Counterfoil's replies differ from those of `langgraph dev`. docs/start/moving.md repeats each
# `what` and `why`. A difference that no case covers fails the check, and so does a case that no longer occurs.
#
# `at` is a regular expression for the whole of scenario/step/keys. `there` and `here` are the two values, and one that
# is left out is absent. <text>, <number>, <object> and <list> stand for any such value, <accepted> for any reply with
# the status 200, and the key "..." for any other keys.

# Runs

- what: A resume gets 409 if nothing is waiting, if it names an unknown id, or if it could answer either of two interrupts.
  why: A stale tab must not answer a question that it never showed.
  cases:
    - {at: 'resume:wrong_id/wait|resume_each/(stale|ambiguous)', there: <accepted>, here: {refused: 409}}
    - {at: 'resume:wrong_id/runs/body', there: {run_id: <id>, status: success}}

- what: A copy of a paused thread is `idle`. Run it with no input, and it asks again.
  why: A question or an approval belongs to one run, and is answered once.
  cases:
    - {at: 'copy/resume', there: <accepted>, here: {refused: 409}}

- what: '`goto: "__end__"` ends a paused thread''s run. There, the interrupt is raised again.'
  why: Front ends send it to dismiss an interrupt.
  cases:
    - {at: 'resume:end/wait/body/__interrupt__', there: <list>}
    - {at: 'resume:end/state/body/next', there: ask}

- what: A request that repeats an `Idempotency-Key` gets the first one's run.
  why: A retry must not pay again.
  cases:
    - {at: 'repeated_request/again/body/log', there: first}
    - {at: 'repeated_request/again/body/log', there: second}
    - {at: 'repeated_request/again/(content-)?location', there: <text>, here: <another id>}

- what: A run cannot begin at a subgraph's checkpoint (422), and an edit there returns no `checkpoint_map`. Edit, and then resume the thread.
  why: The ledger tells a repeat from a new action by the thread's own checkpoints.
  cases:
    - {at: 'inside_a_subgraph/run_from', there: <accepted>, here: {refused: 422}}
    - {at: 'inside_a_subgraph/update/body/(checkpoint|configurable)/checkpoint_map', there: <object>}

- what: '`durability="exit"` saves every step, as `"async"` does.'
  why: A run has to survive a crash.
  cases:
    - {at: 'durability:exit/history/body', here: {next: <list>}}

- what: Copying a running thread, or deleting a running run, is 409.
  why: An effect may be on its way.
  cases:
    - {at: 'while_running/copy', there: <accepted>, here: {refused: 409}}
    - {at: 'while_running/delete_run', there: {status: 204, body: null}, here: {refused: 409}}

- what: '`cancel` always returns 204, once the run has stopped.'
  why: Stopping is one transaction, so there is nothing to wait for.
  cases:
    - {at: 'cancel:interrupt/cancel/status', there: 200, here: 204}
    - {at: 'cancel:rollback/cancel/status', there: 202, here: 204}
    - {at: 'cancel:interrupt/cancel/body', there: {}, here: null}
    - {at: 'cancel:interrupt/cancel/(content-)?location', there: <text>}

- what: A thread is `interrupted` only while a run waits. After a cancel, or an edit that leaves steps to do, it is `idle`.
  why: Inboxes list the threads that have that status.
  cases:
    - {at: '((cancel:(interrupt|many)|edit)/thread|supersteps/(create|from_input))/body/status', there: interrupted, here: idle}

- what: '`wait` and `join` always return the graph''s output, including what finished branches wrote. There, a late `join` gives the whole state, or only the interrupts.'
  why: The result should not depend on when it is asked for.
  cases:
    - {at: 'state:asking(_inside)?/join/body/log', here: <list>}
    - {at: 'state:typed/join/body/(question|notes)', there: <text>}
    - {at: 'resume_each/first/body/log', here: A}

- what: A failed run shows its exception's message, whatever the class. There, most classes give "An internal error occurred".
  why: Its user can read the same message under `/v1`. Catch in the graph what users must not see.
  cases:
    - {at: 'bad_run:os_error/wait/body/__error__/message', there: An internal error occurred, here: no such order}

- what: A run's `kwargs` has only `stream_mode` and `subgraphs`, and its `metadata` only what its request gave. The same holds in its webhook.
  why: Input and config are stored once, and an approver can read a run without its thread.
  cases:
    - at: '(others_threads/run|background/(create|get)|stateless/(create|batch)|webhook:\w+/sent)/body/kwargs/(input|config|context)'
      there: <object>
    - {at: '[^/]+/[^/]+/body/kwargs/(command|interrupt_before|interrupt_after|webhook|feedback_keys)', there: null}
    - {at: '[^/]+/[^/]+/body/kwargs/(temporary|resumable)', there: false}
    - {at: '[^/]+/[^/]+/body/kwargs/(temporary|checkpoint_during)', there: true}
    - {at: 'webhook:\w+/sent/body/kwargs/webhook', there: <text>}
    - {at: '[^/]+/[^/]+/body/kwargs/durability', there: async}
    - at: '(others_threads/run|background/(create|get)|stateless/(create|batch)|webhook:\w+/sent)/body/metadata/(created_by|graph_id|assistant_id|tag)'
      there: <text>

- what: A stateless run's `Location` and `Content-Location` name a thread.
  why: Its stream can be rejoined there.
  cases:
    - {at: 'stateless/(stream|create)/content-location', there: /runs/<id>, here: /threads/<id>/runs/<id>}
    - {at: 'stateless/stream/location', there: /runs/<id>/stream, here: /threads/<id>/runs/<id>/stream}

# What a graph is told

- what: Without an `Auth`, `user_id`, `langgraph_auth_user_id` and `langgraph_auth_permissions` are absent from the config, not empty.
  why: An empty name would put every caller's memories in one place.
  cases:
    - {at: '.*/(metadata|configurable(/body)?|messages(\|[^/]*)?)/(user_id|langgraph_auth_user_id)', there: ""}
    - {at: '.*/configurable(/body)?/langgraph_auth_permissions', there: []}

- what: Nothing carries `run_attempt`, `langgraph_request_id`, or the platform's versions, plan, host and LangSmith fields. `/info` has our version.
  why: They describe LangGraph's platform.
  cases:
    - {at: '.*/(metadata|messages(\|[^/]*)?)/run_attempt', there: 1}
    - {at: '.*/(metadata|messages(\|[^/]*)?)/langgraph_(version|api_version|plan|host|api_url)', there: <text>}
    - {at: '.*/(metadata|configurable|messages(\|[^/]*)?)/langgraph_request_id', there: <id>}
    - {at: 'cron_fires/configurable/body/langgraph_request_id', there: null}
    - {at: '[^/]+/[^/]+/body/langsmith_session_name', there: null}
    - {at: '[^/]+/ok/body/services', there: {}}
    - {at: 'other_routes/info/body/version', there: <text>, here: <text>}
    - {at: 'other_routes/info/body/flags/langsmith_tracing_(replicas|session_on_runs)', there: true}
    - {at: 'other_routes/info/body/host', there: <object>}

- what: A key of `context` that the graph's schema lacks stays in `configurable`.
  why: Older graphs read their settings from there.
  cases:
    - {at: 'settings:unknown_context/seen/body/value/configurable/other', here: 1}

# Streams

- what: '`join_stream` with no `last_event_id` gives the run from its start, and every choice of modes has the `metadata` event.'
  why: Every stream is stored, so that a late client misses nothing.
  cases:
    - {at: 'rejoin/(one_mode|ended)/body', here: {metadata: {run_id: <id>, attempt: 1}}}
    - {at: 'rejoin/ended/body', here: {values: <object>}}
    - {at: 'rejoin/ended/body', here: {updates: <object>}}
    - at: 'rejoin/one_mode/location'
      there: /threads/<id>/runs/<id>/stream
      here: '/threads/<id>/runs/<id>/stream?stream_mode=updates'

- what: In the modes `checkpoints` and `debug`, a config is only an address, and metadata only `source`, `step` and `parents`.
  why: The rest can hold the authenticated user and forwarded headers.
  cases:
    - {at: 'stream:.*/(parent_)?config/configurable/(run_id|graph_id|assistant_id)', there: <text>}
    - {at: 'stream:.*/(parent_)?config/configurable/langgraph_auth_user', there: null}
    - {at: 'stream:.*/(parent_)?config/configurable/__(request_start_time_ms|after_seconds)__', there: <number>}
    - at: 'stream:.*/resumed/body/(checkpoints[^/]*|debug[^/]*/payload)/metadata/(created_by|(graph|assistant|thread|run)_id|langgraph_node|(langgraph_)?checkpoint_ns)'
      there: <text>
    - {at: 'stream:.*/resumed/body/(checkpoints[^/]*|debug[^/]*/payload)/metadata/langgraph_(triggers|path)', there: <list>}
    - {at: 'stream:.*/resumed/body/(checkpoints[^/]*|debug[^/]*/payload)/metadata/langgraph_step', there: 2}
    - {at: 'stream:.*/resumed/body/(checkpoints[^/]*|debug[^/]*/payload)/metadata/checkpoint_map', there: <object>}

- what: In the mode `events`, a resumed graph's `input` is null, not the command.
  why: The answer is recorded first, and the graph then goes on from its checkpoint.
  cases:
    - {at: 'stream:asking_inside:events:\w+/resumed/body/events/data/input', there: {resume: this, "...": null}, here: null}

- what: An interrupt with no `response_schema` lacks that key in streams and results, as it does in states on both servers.
  why: An interrupt has one form everywhere.
  cases:
    - {at: '.*/__interrupt__/response_schema', there: null}

# Values

- what: NUL stays in text. An integer past 64 bits in a stream, or a lone surrogate in an interrupt, does not fail the run.
  why: There, NUL becomes U+FFFD, and the others are errors of the encoder.
  cases:
    - {at: 'odd:nul:.*', there: "a\uFFFDb", here: "a\0b"}
    - {at: 'odd:(long_integer:custom|surrogate:interrupt)/parts/body/error', there: {error: TypeError, message: <text>}}
    - {at: 'odd:long_integer:custom/parts/body/custom', here: {odd: <number>}}
    - {at: 'odd:surrogate:interrupt/parts/body/updates', here: {__interrupt__: &mended [{id: <id>, value: ["half ? of an emoji", /w==]}]}}
    - {at: 'odd:surrogate:interrupt/thread/body/interrupts/<id>', here: *mended}

- what: An exception in a thread's `values` or `interrupts` is its `repr`, as it is in states on both servers.
  why: A thread is read from its checkpoint, which holds only that.
  cases:
    - at: 'odd:errors:(state/thread/body/values|interrupt/thread/body/interrupts/<id>|interrupt/parts/body/updates/__interrupt__)/value'
      there: {error: <text>, message: <text>}
      here: <text>

# Threads, assistants and crons

- what: A state's `metadata` lacks `thread_id` and a parent graph's labels, and after an edit `graph_id`.
  why: That is all that LangGraph's own savers keep. The thread and the `checkpoint` have the rest.
  cases:
    - {at: '.*/(body|tasks/state)/metadata/thread_id', there: <id>}
    - {at: '(state:asking_inside/with_subgraphs/body/tasks/state|inside_a_subgraph/\w+/body)/metadata/(langgraph_node|(langgraph_)?checkpoint_ns)', there: <text>}
    - {at: '(state:asking_inside/with_subgraphs/body/tasks/state|inside_a_subgraph/\w+/body)/metadata/langgraph_(triggers|path)', there: <list>}
    - {at: '(state:asking_inside/with_subgraphs/body/tasks/state|inside_a_subgraph/\w+/body)/metadata/langgraph_step', there: 2}
    - {at: '(state:asking_inside/with_subgraphs/body/tasks/state|inside_a_subgraph/\w+/body)/metadata/checkpoint_map', there: <object>}
    - {at: 'edit/state/body/metadata/graph_id', there: plain}

- what: A thread's `config` is empty.
  why: It would show one user's settings to the thread's other readers.
  cases:
    - {at: '[^/]+/[^/]+/body/config/configurable', there: {}}
    - {at: 'background/thread/body/config/tags', there: [t]}

- what: With no `sort_by`, threads are sorted by when they were made. Sort by `updated_at` for the order that you get there.
  why: The default order has an index.
  cases:
    - {at: 'thread_search/default_order/body/thread_id', there: <id>, here: <another id>}

- what: A graph's own assistant is listed for everyone, whatever `Auth` filters, and cannot be deleted.
  why: Everyone's runs use it.
  cases:
    - {at: 'others_resources/own_assistants/body', here: {name: <text>}}
    - {at: 'others_resources/own_assistants/x-pagination-total', there: "1", here: <text>}
    - {at: 'own_assistant/delete', there: {status: 204, body: null}, here: {refused: 409}}

- what: '`set_latest` also brings back that version''s `context`.'
  why: There it keeps the newer one, beside the older `config`.
  cases:
    - {at: 'assistants/(set_latest|get)/body/context/colour', there: blue, here: red}

- what: A cron's `payload` has only its run's options, its `user_id` is its creator even without an `Auth`, and a disabled one has no `next_run_date`.
  why: The schedule is in the cron's own fields, and it runs as its creator.
  cases:
    - {at: '(crons|others_resources)/\w+/body/payload/(schedule|end_time|timezone)', there: <text>}
    - {at: 'crons/\w+/body/payload/enabled', there: false}
    - {at: 'crons/\w+/body/user_id', there: "", here: root}
    - {at: 'crons/(for_thread|search)/body/next_run_date', there: <text>, here: null}

# Errors

- what: "These are 422: an input that is missing, is text, or has none of the graph's keys; an unknown node in a breakpoint; a `command` in `supersteps`; and an edit that the graph cannot take."
  why: There they are ignored, fail the run, or give 400 or 500.
  cases:
    - {at: 'bad_run:(no_input|text_input|unknown_key|breakpoint)/wait|edit/bad_key', there: <accepted>, here: {refused: 422}}
    - {at: '(edit/bad_value|supersteps/command)/refused', there: 500, here: 422}
    - {at: '(edit/bad_node|threads/edit_without_graph)/refused', there: 400, here: 422}

- what: An unknown graph, thread, run or checkpoint is 404, and a bad namespace or item in the store 422.
  why: There, some routes give 400, 409, 422, an empty state, or an error inside a 200.
  cases:
    - {at: 'bad_run:no_graph/wait/refused|missing_thread/malformed/refused', there: 422, here: 404}
    - {at: '(others_threads|missing_thread)/copy/refused|others_threads/take_over/refused', there: 409, here: 404}
    - at: 'others_threads/join_stream_run|rejoin/no_run'
      there: {body: [{error: {error: HTTPException, message: <text>}}], "...": null}
      here: {refused: 404}
    - {at: 'background/join_missing', there: {body: {__error__: <object>}, "...": null}, here: {refused: 404}}
    - {at: 'history/(run_)?at_nothing', there: <accepted>, here: {refused: 404}}
    - {at: 'store/no_namespace/refused', there: 400, here: 422}

- what: The message of a failed `assert` in an `Auth` handler is not sent. Raise `HTTPException` to give one.
  why: It often holds the token.
  cases:
    - {at: 'signing_in/handler_asserts/why', there: Not yours., here: <text>}

# More and less

- what: "These are not served: `/a2a`, `/docs`, `/threads/{id}/storage`, `DELETE /mcp`, and the commands of `threads.stream()`."
  why: Use `/openapi.json` for `/docs`, and `runs.stream()` for `threads.stream()`, which is deprecated. `/mcp` has no sessions to end.
  cases:
    - {at: 'other_routes/(a2a|docs)|threads/storage', there: <accepted>, here: {refused: 404}}
    - {at: 'mcp/delete/refused', there: 404, here: 405}
    - {at: 'other_routes/commands/body', there: success, here: error}

- what: "These work only here: any name as a thread's id, a graph's name as its assistant's id, the mode `tools`, `keep_latest`, `select` on states, a checkpoint or its id as `before`, `context` beside `configurable`, and a search for the assistants of an unknown graph."
  why: The SDK offers them, and `langgraph dev` refuses or ignores them.
  cases:
    - at: 'threads/named|own_assistant/by_name|stream:\w+:tools:\w+/\w+|thread_search/keep_latest|history/before_id'
      there: {refused: 422}
      here: <accepted>
    - {at: 'history/before', there: {refused: 500}, here: <accepted>}
    - {at: 'bad_run:config_and_context/wait', there: {refused: 400}, here: <accepted>}
    - {at: 'assistants/of_no_graph', there: {refused: 404}, here: {body: [], "...": null}}
    - {at: 'history/select/body/(tasks|interrupts)', there: []}
    - {at: 'history/select/body/(metadata|(parent_)?checkpoint)', there: <object>}
    - {at: 'history/select/body/(created_at|(parent_)?checkpoint_id)', there: <text>}

- what: Some replies have more fields, such as a thread's `context` and `ttl`, and a run's `counterfoil_run_id`.
  why: Clients pass over fields that they do not know.
  cases:
    - {at: '[^/]+/[^/]+/body/(context|interrupts)', here: {}}
    - {at: '[^/]+/[^/]+/body/(error|cancel_reason|counterfoil_run_id)', here: null}
    - {at: '[^/]+/[^/]+/body/counterfoil_run_id', here: <id>}
    - {at: 'threads/\w+/body/ttl', here: {strategy: delete, ttl_minutes: 60.0}}
    - {at: 'webhook:\w+/sent/body/interrupts', here: <list>}
    - {at: 'copy/copy/body/values', here: {log: [first]}}
    - {at: '(crons|others_resources)/\w+/body/now', here: <time>+00:00}
    - {at: 'history/at_id/body/checkpoint/checkpoint_ns', here: ""}
    - {at: 'stream:.*/body/checkpoints[^/]*/(parent_)?checkpoint', here: <object>}
    - {at: 'stream:.*/body/checkpoints[^/]*/parent_checkpoint', here: null}
    - {at: 'other_routes/info/body/server', here: counterfoil}
    - {at: 'other_routes/info/body/flags/strict_resume', here: true}
