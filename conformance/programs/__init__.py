"""Generates small programs, runs each through pauses and kills, and checks what reached the service.

Two programs in three have up to six loops, each of which calls an effect for up to four people. The rest take trips.
Programs vary in:

- the graph: nodes in a chain or side by side, or an entrypoint; subgraphs, tasks, `interrupt()` and retries;
- the loop: over a list, a set or a shrinking query, by `for`, `gather`, a thread pool, tasks, subgraphs or `Send`;
- the key: none, or made from text, an address in any case, a set, a mapping, an instant or a `Decimal`;
- the text that is sent: fixed, with the time or the process's id, or drafted by a model that never repeats itself;
- what is around the call: an approval, a lookup, a dedupe window, `except Declined` or `except Exception`;
- their luck: up to three SIGKILLs at named points, a lost request or reply, a refusal, a rejection, a second request.

Each new process has another `PYTHONHASHSEED`, and half of the programs get a new process at every pause. The seed fixes
the programs and their luck, but not how threads interleave.

The simulated operator grants a plain approval without looking for a repeat, and gives no help where a lookup or a
dedupe window should do. `findings` lists the faults. A failed run is one too, unless the program left a real refusal
uncaught, swallowed a pause, was rejected three times for one action, or needs approval of a text that holds the time or
the process's id.
"""
