"""Workers on PostgreSQL, measured.

What a run writes is read from PostgreSQL's own counters, over runs that need no queue. What it leaves is measured after
`VACUUM FULL`, with indexes and traces.
"""
