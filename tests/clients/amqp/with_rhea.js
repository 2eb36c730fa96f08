// rhea's tour, as test_amqp_clients.py drives it: URL QUEUE. It fails by throwing.
const assert = require("node:assert/strict");
const { on, once } = require("node:events");
const rhea = require("rhea");
const WebSocket = require("ws");

const [url, queue] = [new URL(process.argv[2]), process.argv[3]];

function connect() {
  const options = { reconnect: false, idle_time_out: 60000, max_frame_size: 4096, username: "a" };
  if (url.protocol === "ws:") {
    const dial = rhea.websocket_connect(WebSocket);
    options.connection_details = dial(url.href, ["binary", "AMQPWSB10", "amqp"]);
  } else {
    Object.assign(options, { host: url.hostname, port: url.port });
  }
  return rhea.create_container().connect(options);
}

async function send(sender, ...messages) {
  if (!sender.sendable()) await once(sender, "sendable");
  for (const message of messages) {
    sender.send(message);
    await once(sender, "accepted");
  }
}

// Return all that the source holds now, and the link.
async function drain(connection, source) {
  const receiver = connection.open_receiver({ source, credit_window: 0, autoaccept: false });
  await once(receiver, "receiver_open");
  const received = [];
  receiver.on("message", (context) => received.push(context));
  receiver.add_credit(100);
  receiver.drain_credit();
  await once(receiver, "receiver_drained");
  return [received, receiver];
}

async function close(receiver) {
  receiver.close();
  await once(receiver, "receiver_close");
}

async function tour() {
  const connection = connect();
  const large = Buffer.alloc(300000, "\x00\xff", "latin1");
  const bodies = [rhea.message.data_section(large), "grüße", { a: [1, null] }, 3];
  const messages = bodies.map((body, n) => ({ body, application_properties: { n, "é": "ü" } }));
  await send(connection.open_sender(`queue://${queue}`), ...messages);

  const filter = rhea.filter.selector("n >= 2");
  const [browsed] = await drain(connection, { address: queue, distribution_mode: "copy", filter });
  assert.deepEqual(browsed.map((each) => each.message.body), bodies.slice(2));

  const [received, receiver] = await drain(connection, queue);
  assert.deepEqual(received.map((each) => each.message.body), bodies);
  assert.deepEqual(received[1].message.application_properties, { n: 1, "é": "ü" });
  const outcomes = [
    (delivery) => delivery.accept(),
    (delivery) => delivery.reject({ condition: "test:bad" }),
    (delivery) => delivery.release(),
    (delivery) => delivery.modified({ delivery_failed: true }),
  ];
  for (const [n, settle] of outcomes.entries()) {
    settle(received[n].delivery);
    await new Promise(setImmediate); // rhea would join neighbours into one disposition.
  }
  await close(receiver);
  const [again] = await drain(connection, queue);
  const counts = again.map(({ message }) => [message.body, message.delivery_count ?? 0]);
  assert.deepEqual(counts, [[bodies[2], 0], [bodies[3], 1]]);
  again.forEach((each) => each.delivery.accept());

  const replies = connection.open_receiver({ source: { dynamic: true } });
  const arrivals = on(replies, "message");
  await once(replies, "receiver_open");
  await send(connection.open_sender({ target: {} }), { to: replies.source.address, body: "reply" });
  assert.equal((await arrivals.next()).value[0].message.body, "reply");

  const [{ sender }] = await once(connection.open_sender("missing"), "sender_error");
  assert.equal(sender.error.condition, "amqp:not-found");
  connection.close();
  await once(connection, "connection_close");
  console.log("done");
}

tour();
