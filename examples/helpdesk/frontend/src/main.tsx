import { QueryClientProvider, useQuery } from "@tanstack/react-query";
import { createRoot } from "react-dom/client";
import { Refused, api, data, queries } from "./api";
import { Desk } from "./Desk";
import { Form, Trouble } from "./Form";
import "./style.css";

function App() {
  const me = useQuery({ queryKey: ["me"], queryFn: whoAmI });
  if (me.data) return <Desk key={me.data.id} me={me.data} />;
  return <main className="alone">{me.data === null ? <LogIn /> : <Trouble error={me.error} />}</main>;
}

async function whoAmI() {
  try {
    const me = await data(api.GET("/api/session"));
    if (sessionStorage.getItem("user") !== String(me.id)) {
      // Nothing of the last user's stays.
      queries.removeQueries({ predicate: (it) => it.queryKey[0] !== "me" });
      sessionStorage.clear();
      sessionStorage.setItem("user", String(me.id));
    }
    return me;
  } catch (error) {
    if (error instanceof Refused && error.status === 401) return null;
    throw error;
  }
}

function LogIn() {
  async function logIn({ username, password }: Record<string, string>) {
    await data(api.POST("/api/session", { body: { username, password } }));
    await queries.invalidateQueries({ queryKey: ["me"] });
  }
  return (
    <div className="card">
      <h1>Help desk</h1>
      <Form send={logIn}>
        <label>
          Name
          <input name="username" required autoFocus autoComplete="username" autoCapitalize="none" />
        </label>
        <label>
          Password
          <input name="password" type="password" required autoComplete="current-password" />
        </label>
        <button className="primary">Log in</button>
      </Form>
    </div>
  );
}

createRoot(document.getElementById("root")!).render(
  <QueryClientProvider client={queries}>
    <App />
  </QueryClientProvider>,
);
