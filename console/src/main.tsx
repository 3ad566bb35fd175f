import { Refused } from "@counterfoil/client";
import { QueryClient, QueryClientProvider } from "@tanstack/react-query";
import { createRoot } from "react-dom/client";
import { Router } from "wouter";
import { useAddress, useSearchText } from "./address";
import { Shell } from "./Shell";
import { SignedIn } from "./auth/SignedIn";
import { Boundary } from "./ui/states";
import "./styles/base.css";
import "./styles/parts.css";
import "./styles/auth.css";
import "./styles/inbox.css";
import "./styles/cards.css";
import "./styles/ledger.css";
import "./styles/runs.css";
import "./styles/playground.css";

const isPassing = (error: Error) => error instanceof Refused && (error.status === 0 || error.status >= 500);

const queries = new QueryClient({
  defaultOptions: {
    // The browser's idea of being offline says nothing of a server on this machine, and a decision must not be
    // held back to be sent later.
    queries: { networkMode: "always", retry: (count, error) => count < 1 && isPassing(error) },
    mutations: { networkMode: "always" },
  },
});

createRoot(document.getElementById("root")!).render(
  <Boundary>
    <QueryClientProvider client={queries}>
      <Router hook={useAddress} searchHook={useSearchText} hrefs={(to) => `#${to}`}>
        <SignedIn>
          <Shell />
        </SignedIn>
      </Router>
    </QueryClientProvider>
  </Boundary>,
);
