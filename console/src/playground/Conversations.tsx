import { Link } from "wouter";
import { withQuery } from "../address";
import { usePages } from "../session";
import { When, toneOf } from "../ui/parts";
import { Loaded, More } from "../ui/states";
import { Text } from "../ui/text";
import { STANDINGS } from "./lastRun";
import { requestInWords } from "./Output";

export function Conversations({ open }: { open?: string }) {
  const pages = usePages(["conversations"], (api, cursor) =>
    api.GET("/v1/conversations", { params: { query: { limit: 20, cursor: Number(cursor ?? 0) } } }),
  );
  return (
    <nav className="conversations" aria-label="Your conversations">
      <h2 className="label">Your conversations</h2>
      <Loaded query={pages}>
        {(found) => (
          <ul>
            {!found.length && !pages.hasNextPage && <li className="quiet">None yet.</li>}
            {[...new Map(found.map((it) => [it.thread, it])).values()].map(({ thread, graph, ...it }) => (
              <li key={thread}>
                <Link to={withQuery("/playground", { graph, thread })} aria-current={thread === open}>
                  <span className="brief">
                    <Text>{requestInWords(it.request) || thread}</Text>
                  </span>
                  <small>
                    <Text>{graph}</Text> · <When at={it.updated_at} />
                  </small>
                  {it.status !== "succeeded" && (
                    <span className={`status ${toneOf(it.status)}`}>{STANDINGS[it.status]}</span>
                  )}
                </Link>
              </li>
            ))}
          </ul>
        )}
      </Loaded>
      <More of={pages} />
    </nav>
  );
}
