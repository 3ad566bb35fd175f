import { Refused } from "@counterfoil/client";
import { Failure } from "../ui/states";

export const isRefusedAs = (error: Error | null, ...codes: string[]) =>
  error instanceof Refused && codes.includes(error.code);

interface Props {
  error: Error | null;
  isStale: boolean;
  lookAgain: () => unknown;
  children: string;
}

/** A dialog's refusal. If that is because what the dialog shows is out of date, it offers to read that again. */
export const Outdated = ({ error, isStale, lookAgain, children }: Props) =>
  isStale ? (
    <div className="notice bad" role="alert">
      {children}
      <button type="button" onClick={lookAgain}>
        Look again
      </button>
    </div>
  ) : (
    <Failure error={error} />
  );
