"""The log as one JSON object a line, on standard error."""

import logging
from typing import Any

import structlog

from counterfoil.gate.usage import span_recorder


def _add_run(_: Any, __: str, line: Any) -> Any:
    if (tracer := span_recorder.tracer()) is not None:
        return {"run_id": tracer.run_id, "trace_id": tracer.trace_id, "span_id": tracer.parent().id, **line}
    return line


def write_as_json() -> None:
    """Write every logger's records as JSON, so that what a node logs has its run's ids too."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[
                structlog.stdlib.add_log_level,
                structlog.stdlib.add_logger_name,
                structlog.stdlib.ExtraAdder(),
                structlog.processors.TimeStamper("iso", key="time"),
                _add_run,
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                structlog.processors.format_exc_info,
                structlog.processors.EventRenamer("message"),
                structlog.processors.JSONRenderer(),
            ]
        )
    )
    logging.root.handlers[:] = [handler]
    for name in ("counterfoil", "uvicorn"):
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True
    logging.getLogger("counterfoil").setLevel(logging.INFO)
    logging.captureWarnings(True)
