import { useState } from "react";

/** State that outlives a reload or a look at another ticket. It is this tab's, and goes when its user changes. */
export function useKept<T>(name: string): [T | null, (value: T | null) => void] {
  const [value, setValue] = useState<T | null>(() => JSON.parse(sessionStorage.getItem(name) ?? "null"));
  function keep(value: T | null) {
    setValue(value);
    sessionStorage.setItem(name, JSON.stringify(value));
  }
  return [value, keep];
}
