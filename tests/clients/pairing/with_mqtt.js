// MQTT.js over WebSocket, run by tests/support/third_party_clients.py: ROLE HOST PORT ADDRESS.
const fs = require("node:fs");
const mqtt = require("mqtt");

const [role, host, port, address] = process.argv.slice(2);

function show(topic, body, packet) {
  const { contentType = null, userProperties = {} } = packet.properties ?? {};
  const properties = userProperties;
  const record = { body: body.toString("hex"), content_type: contentType, properties };
  console.log(JSON.stringify(record));
}

async function main() {
  const options = { protocolVersion: 5, reconnectPeriod: 0, connectTimeout: 60000 };
  const client = await mqtt.connectAsync(`ws://${host}:${port}/mqtt`, options, false);
  if (role === "consume") {
    client.on("message", show);
    await client.subscribeAsync(address, { qos: 2 });
    return;
  }
  for (const record of JSON.parse(fs.readFileSync(0, "utf8"))) {
    const properties = { contentType: record.content_type };
    if (Object.keys(record.properties).length) properties.userProperties = record.properties;
    await client.publishAsync(address, Buffer.from(record.body, "hex"), { qos: 2, properties });
  }
  await client.endAsync();
}

main();
