import { useEffect, useState } from "react";
import { queries } from "./api";
import type { components } from "./generated/live";

const RETRY_MS = 1000;
const BETWEEN_READS_MS = 300;

// The keys of what has to be read again, as JSON.
const stale = new Set<string>();
let isReading = false;

/** Reads a query again. All the changes that come during one round of reads share the next. */
async function refresh(key: unknown[]) {
  stale.add(JSON.stringify(key));
  if (isReading) return;
  isReading = true;
  await null; // For the other keys of this change.
  while (stale.size > 0) {
    const round = [...stale].map((it) => ({ queryKey: JSON.parse(it) }));
    stale.clear();
    // A first read that is under way would otherwise be kept, though it may be older than the change.
    await Promise.all(round.map((it) => queries.cancelQueries(it).then(() => queries.invalidateQueries(it))));
    await new Promise((resolve) => setTimeout(resolve, BETWEEN_READS_MS));
  }
  isReading = false;
}

/** Reads again whatever Django says has changed, and everything after a gap. Returns whether it is listening. */
export function useLive(): boolean {
  const [isLive, setLive] = useState(false);

  useEffect(() => {
    let socket: WebSocket, retry: number;
    function connect() {
      socket = new WebSocket(`${location.origin.replace("http", "ws")}/ws`);
      socket.onmessage = (event) => {
        const message: components["schemas"]["Push"] = JSON.parse(event.data);
        setLive(true);
        const change = message.action === "ticket_changed" ? message.payload : undefined;
        refresh(change ? ["ticket", change.ticket] : ["ticket"]);
        if (!change || change.has_new_state) refresh(["tickets"]);
      };
      socket.onclose = () => {
        setLive(false);
        queries.invalidateQueries({ queryKey: ["me"] }); // The session may have ended.
        retry = setTimeout(connect, RETRY_MS);
      };
    }
    connect();
    return () => {
      clearTimeout(retry);
      socket.onclose = null;
      socket.close();
    };
  }, []);

  return isLive;
}
