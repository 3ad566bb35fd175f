// What every front end has to do. `decide` is the client's own call, and `decideByName` that of docs/serve/frontends.md.
import assert from "node:assert/strict";
import { received, signal, signalled, until, v1 } from "./support.js";

const APPROVE = { type: "approve" };
const REJECT = { type: "reject", message: "Too much" };
const refund = (order, cents) => ({ name: "refund", args: { order, cents } });
const paid = async (order) => (await received(order)).map(({ cents }) => cents);
const refused = (attempt, code) => assert.rejects(attempt, new RegExp(`409.*${code}.*send command=`, "s"));

async function opened(client, text) {
  const tab = await client.open();
  await tab.say(text);
  return tab;
}

/** Returns the thread of the run that waits for this signal, once that is parked. */
async function asleep(name) {
  const found = async () => (await v1("runs?status=waiting")).items.find((run) => run.waits[0]?.name === name);
  return (await until(found)).thread;
}

export const always = {
  async chats(client) {
    const tab = await opened(client, "Hello once");
    await tab.say("Hello again");
    assert.deepEqual(tab.messages, ["Hello once", "Done: Hello once", "Hello again", "Done: Hello again"]);
  },

  async "answers an interrupt()"(client) {
    const tab = await opened(client, `ask ${client.question}`);
    assert.deepEqual(tab.cards, [{ name: "Which colour?", args: {} }]);
    await tab.answer("teal");
    assert.match(tab.messages.at(-1), /Done: .*teal/);
    assert.deepEqual(tab.cards, []);
  },

  async rejects(client, order) {
    const tab = await opened(client, `refund ${order} 50`);
    await tab.decide(REJECT);
    assert.match(tab.messages.at(-1), /Done: .*Too much/);
    assert.deepEqual([tab.cards, await paid(order)], [[], []]);
  },

  async "approves with a change, and from a stale tab nothing else"(client, order) {
    const tab = await opened(client, `refund ${order} 120`);
    const stale = await client.open(tab.thread);
    const changed = (cents) => ({ type: "edit", edited_action: refund(order, cents) }); // A field's value is text.

    await assert.rejects(() => tab.decide(changed("ninety")), /422.*edit_refused/s);
    const reloaded = await client.open(tab.thread);
    await reloaded.decide(changed("90"));
    assert.match(reloaded.messages.join("\n"), /Done: .*changed cents from 120 to 90/);

    await assert.rejects(() => stale.decide(changed("70")), /409/);
    assert.deepEqual(await paid(order), [90]);
  },

  async "decides two approvals of one turn"(client, order) {
    const tab = await opened(client, `refund ${order} 50 and refund ${order} 9000`);
    const choice = ({ args }) => (args.cents === 50 ? APPROVE : REJECT);
    if (tab.decideAll) {
      await tab.decideAll(tab.cards.map(choice));
    } else {
      await refused(() => tab.decide(APPROVE), "bare_resume");
      assert.deepEqual(await paid(order), []);
      const reloaded = await client.open(tab.thread);
      for (const _ of ["first", "second"]) await reloaded.decideByName(choice(reloaded.cards[0]));
      Object.assign(tab, { cards: reloaded.cards, messages: reloaded.messages });
    }
    assert.match(tab.messages.at(-1), /Done: .*Too much/);
    assert.deepEqual([tab.cards, await paid(order)], [[], [50]]);
  },

  async "approves what it shows, and from a stale tab nothing else"(client, order) {
    const tab = await opened(client, `refund ${order} 50 then refund ${order} 9000`);
    const stale = [await client.open(tab.thread), await client.open(tab.thread)];
    for (const { cards } of [tab, ...stale]) assert.deepEqual(cards, [refund(order, 50)]);
    assert.deepEqual(await paid(order), []);

    await tab.decide(APPROVE);
    assert.deepEqual([tab.cards, await paid(order)], [[refund(order, 9000)], [50]]);

    await refused(() => stale[0].decide(APPROVE), client.namesCheckpoint ? "already_decided" : "bare_resume");
    await refused(() => stale[1].decideByName(APPROVE), "already_decided");
    assert.deepEqual(await paid(order), [50]);

    await (client.namesCheckpoint ? tab.decide(APPROVE) : tab.decideByName(APPROVE));
    assert.deepEqual([tab.cards, await paid(order)], [[], [50, 9000]]);
  },

  async "rejoins after a reload"(client, order) {
    const left = await client.open();
    left.say(`work ${order} then refund ${order} 50`);
    await signalled(`working ${order}`);
    left.close();

    let tab = await client.open(left.thread);
    assert.deepEqual(tab.cards, []);
    await signal(order);
    await until(async () => {
      if (!client.followsRun) tab = await client.open(left.thread);
      return tab.cards.length && !tab.stream?.isLoading;
    });
    assert.deepEqual(tab.cards, [refund(order, 50)]);
    await tab.decideByName(APPROVE);
    assert.match(tab.messages.join("\n"), /Done: .*worked/);
    assert.deepEqual(await paid(order), [50]);
  },
};

export const longer = {
  async "follows a run through its wait for a signal"(client, name) {
    const tab = await client.open();
    const saying = tab.say(`expect ${name}`);
    const thread = await asleep(name);
    assert.deepEqual(tab.cards, []);

    await v1(`threads/${thread}/signals/${name}`, { value: "X1" });
    await saying;
    assert.match(tab.messages.at(-1), /Done: .*X1/);
    assert.deepEqual(tab.cards, []);
  },

  async "leaves a sleeping run alone when its tab is closed"(client, name) {
    const left = await client.open();
    left.say(`expect ${name}`);
    const thread = await asleep(name);
    left.close();

    let tab = await client.open(thread);
    assert.deepEqual(tab.cards, []);
    await v1(`threads/${thread}/signals/${name}`, { value: "X1", wait: true });
    await until(async () => {
      if (!client.followsRun) tab = await client.open(thread);
      return /Done: .*X1/.test(tab.messages.join("\n"));
    });
  },

  async "approves nothing from a tab that showed a question"(client, order) {
    const tab = await opened(client, `ask ${client.question} then refund ${order} 50`);
    const stale = await client.open(tab.thread);
    await tab.answer("teal");

    await refused(() => stale.decide(APPROVE), "bare_resume");
    assert.deepEqual(await paid(order), []);
    await tab.decideByName(APPROVE);
    assert.deepEqual(await paid(order), [50]);
  },

  async "approves nothing from a tab that showed an earlier turn"(client, order) {
    const tab = await opened(client, `refund ${order} 50`);
    const stale = await client.open(tab.thread);
    await tab.decide(REJECT);
    await tab.say(`refund ${order} 9000`);

    await refused(() => stale.decide(APPROVE), "(bare_resume|already_decided)");
    assert.deepEqual([tab.cards, await paid(order)], [[refund(order, 9000)], []]);
  },
};

// For the clients that have these buttons, by the method that a tab needs.
export const extra = {
  async dismiss(client, order) {
    const tab = await opened(client, `refund ${order} 50`);
    await tab.dismiss();
    assert.deepEqual(tab.cards, []);
    await tab.say("Hello again");
    assert.deepEqual([tab.messages.at(-1), await paid(order)], ["Done: Hello again", []]);
  },

  async sayInstead(client) {
    const tab = await opened(client, `ask ${client.question}`);
    await tab.sayInstead("Hello instead");
    assert.deepEqual([tab.messages.at(-1), tab.cards], ["Done: Hello instead", []]);
    const { values } = await tab.stream.client.threads.getState(tab.thread);
    assert.equal(values.messages.filter(({ type }) => type === "tool").length, 1);
  },

  async listed(client) {
    const tab = await opened(client, "Hello");
    const found = (await tab.listed()).find((it) => it.thread_id === tab.thread);
    assert.equal(found.values.messages.at(-1).content, "Done: Hello");
  },

  async edit(client) {
    const tab = await opened(client, "Hello once");
    await tab.say("Hello again");
    await tab.edit(2, "Hello instead");
    assert.deepEqual(tab.messages, ["Hello once", "Done: Hello once", "Hello instead", "Done: Hello instead"]);
  },

  async regenerate(client, order) {
    const tab = await opened(client, `refund ${order} 50`);
    const stale = await client.open(tab.thread);
    await tab.regenerate();

    await refused(() => stale.decide(APPROVE), "approval_void");
    assert.deepEqual([tab.cards, await paid(order)], [[refund(order, 50)], []]);
    await tab.decide(APPROVE);
    assert.deepEqual(await paid(order), [50]);
  },
};
