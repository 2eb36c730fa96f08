// A tour with amqplib, which passes against RabbitMQ too.
// Usage: node with_amqplib.js URL NAME

const assert = require("node:assert/strict");
const { EventEmitter, on, once } = require("node:events");
const amqp = require("amqplib");

const [url, name] = process.argv.slice(2);

// Returns a function that gives the next delivery, or null if the broker cancels the consumer.
async function consume(channel, queue, options) {
  const emitter = new EventEmitter();
  const deliveries = on(emitter, "message");
  await channel.consume(queue, (message) => emitter.emit("message", message), options);
  return async () => (await deliveries.next()).value[0];
}

async function workQueue(channel) {
  await channel.assertExchange(name, "topic", { autoDelete: true });
  await channel.assertQueue(name, { durable: true });
  await channel.bindQueue(name, name, "job.#");
  const headers = { ratio: 0.25, tags: ["a", 1], raw: Buffer.from([255]), inner: { ok: true } };
  for (let number = 0; number < 100; number++) {
    channel.publish(name, `job.${number}`, Buffer.from(`${number}`), { persistent: true, headers });
  }
  await channel.waitForConfirms();

  await channel.prefetch(10);
  const next = await consume(channel, name);
  for (let number = 0; number < 100; number++) {
    const message = await next();
    assert.equal(message.fields.routingKey, `job.${number}`);
    assert.deepEqual(message.properties.headers, headers);
    if (number === 9) assert.equal((await channel.checkQueue(name)).messageCount, 90);
    if (number % 10 === 9) channel.ack(message, true);
  }
  assert.equal((await channel.deleteQueue(name)).messageCount, 0);
  assert.equal(await next(), null);
}

async function returns(channel) {
  const returned = once(channel, "return");
  channel.sendToQueue(`${name}.missing`, Buffer.from("lost"), { mandatory: true });
  const [message] = await returned;
  assert.deepEqual([message.fields.replyCode, `${message.content}`], [312, "lost"]);
}

async function directReplies(channel) {
  const { queue } = await channel.assertQueue("", { exclusive: true });
  const nextRequest = await consume(channel, queue, { noAck: true });
  const replyTo = "amq.rabbitmq.reply-to";
  const nextReply = await consume(channel, replyTo, { noAck: true });
  channel.sendToQueue(queue, Buffer.from("ping"), { replyTo, correlationId: "1" });
  const { properties } = await nextRequest();
  channel.sendToQueue(properties.replyTo, Buffer.from("pong"), { correlationId: "1" });
  const reply = await nextReply();
  assert.deepEqual([`${reply.content}`, reply.properties.correlationId], ["pong", "1"]);
}

async function refusal(channel) {
  channel.on("error", () => {});
  await assert.rejects(channel.checkExchange(`${name}.missing`), { code: 404 });
}

async function main() {
  const connection = await amqp.connect(url);
  for (const part of [workQueue, returns, refusal, directReplies]) {
    await part(await connection.createConfirmChannel());
  }
  await connection.close();
  console.log("done");
}

main();
