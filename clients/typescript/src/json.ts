const { rawJSON } = JSON as { rawJSON?: (text: string) => unknown };

/** `JSON.parse` would round an integer past 2^53, such as an account number. Here it becomes a `JSON.rawJSON`. */
export function parseExactly(text: string): unknown {
  return JSON.parse(text, (_, value: unknown, context?: { source?: string }) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && rawJSON && context?.source
      ? rawJSON(context.source)
      : value,
  );
}
