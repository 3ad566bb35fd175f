import { Component, type ReactNode } from "react";
import type { Pages } from "../session";
import { inPlainWords, isDenial } from "./refusals";
import { Text } from "./text";

export const Loading = () => (
  <div className="loading" role="status" aria-label="Loading">
    <i />
    <i />
    <i />
  </div>
);

export const Empty = ({ title, children }: { title: string; children?: ReactNode }) => (
  <div className="empty">
    <strong>{title}</strong>
    {children && <p>{children}</p>}
  </div>
);

export const Failure = ({ error, retry }: { error: Error | null; retry?: () => unknown }) =>
  error && (
    <div className="notice bad" role="alert">
      <Text>{inPlainWords(error)}</Text>
      {retry && !isDenial(error) && <button onClick={() => retry()}>Try again</button>}
    </div>
  );

interface Reading<T> {
  data: T | undefined;
  error: Error | null;
  refetch: () => unknown;
}

/** What was read before stays on show under an error. */
export function Loaded<T>({ query, children }: { query: Reading<T>; children: (data: T) => ReactNode }) {
  return (
    <>
      <Failure error={query.error} retry={query.refetch} />
      {query.data === undefined ? !query.error && <Loading /> : children(query.data)}
    </>
  );
}

export function More<T>({ of, label = "Show more" }: { of: Pages<T>; label?: string }) {
  return (
    of.hasNextPage && (
      <button className="more" disabled={of.isFetchingNextPage} onClick={() => of.fetchNextPage()}>
        {label}
      </button>
    )
  );
}

export class Boundary extends Component<{ children: ReactNode }> {
  state: { error?: Error } = {};
  static getDerivedStateFromError = (error: Error) => ({ error });

  render() {
    const { error } = this.state;
    if (!error) return this.props.children;
    return <Failure error={new Error(`This cannot be shown: ${error.message}`)} retry={() => location.reload()} />;
  }
}
