// Renders hooks with React DOM, in a simulated browser window.
import { setTimeout as sleep } from "node:timers/promises";
import { Window } from "happy-dom";
import { createElement } from "react";
import { flushSync } from "react-dom";
import { createRoot } from "react-dom/client";

const window = new Window();
Object.assign(globalThis, { window, document: window.document });

/** Mounts a component, and returns the function that unmounts it. */
export function mount(Component) {
  const root = createRoot(window.document.createElement("div"));
  flushSync(() => root.render(createElement(Component)));
  return () => root.unmount();
}

/** Lets React draw what has changed. */
export async function drawn() {
  for (let turn = 0; turn < 5; turn++) await sleep(1);
}

/** One page's connections. Leaving the page cuts them, and as in a browser none of its code hears of that. */
export function connections() {
  const leaving = new AbortController();
  const never = new Promise(() => {});
  const unlessLeft = (error) => (leaving.signal.aborted ? never : Promise.reject(error));
  async function fetchUntilLeft(url, init) {
    const signal = AbortSignal.any([leaving.signal, init?.signal].filter(Boolean));
    const response = await fetch(url, { ...init, signal }).catch(unlessLeft);
    if (!response.body) return response;
    const reader = response.body.getReader();
    const pull = async (controller) => {
      const { done, value } = await reader.read().catch(unlessLeft);
      done ? controller.close() : controller.enqueue(value);
    };
    return new Response(new ReadableStream({ pull, cancel: () => reader.cancel() }), response);
  }
  return { callerOptions: { fetch: fetchUntilLeft }, cut: () => leaving.abort() };
}
