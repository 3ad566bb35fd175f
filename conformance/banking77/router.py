"""Routes a query to the intent whose examples' mean embedding is nearest. It runs all-MiniLM-L6-v2 on this machine."""

import json
import os
from pathlib import Path
from typing import TypedDict

import numpy
import onnxruntime
from huggingface_hub import hf_hub_download
from langgraph.graph import START, StateGraph
from tokenizers import Tokenizer

_MODEL = "Xenova/all-MiniLM-L6-v2"


class State(TypedDict, total=False):
    query: str
    intent: str


def _router(examples_each: int):
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    described = Tokenizer.from_file(hf_hub_download(_MODEL, "tokenizer.json"))
    described.padding = None
    tokenizer = described.compile()
    session = onnxruntime.InferenceSession(hf_hub_download(_MODEL, "onnx/model.onnx"), options)

    def embed(*texts: str):
        ids = (numpy.array([tokenizer.encode(text).ids]) for text in texts)
        inputs = ({"input_ids": it, "attention_mask": numpy.ones_like(it), "token_type_ids": 0 * it} for it in ids)
        return _unit(sum(_unit(session.run(None, it)[0][0].mean(axis=0)) for it in inputs))

    examples = json.loads(Path(os.environ["BANKING77_EXAMPLES"]).read_text())
    centres = {intent: embed(*texts[:examples_each]) for intent, texts in examples.items()}

    def classify(state: State) -> State:
        query = embed(state["query"])
        return {"intent": max(centres, key=lambda intent: centres[intent] @ query)}

    graph = StateGraph(State).add_node(classify).add_edge(START, "classify")
    for intent in centres:
        graph.add_node(intent, lambda _: None)
    return graph.add_conditional_edges("classify", lambda state: state["intent"], list(centres)).compile()


def _unit(vector):
    return vector / numpy.linalg.norm(vector)


def good():
    return _router(10)


def worse():
    return _router(2)
