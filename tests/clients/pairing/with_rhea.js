// rhea, as tests/support/third_party_clients.py drives it: ROLE HOST PORT ADDRESS.
const fs = require("node:fs");
const rhea = require("rhea");

const [role, host, port, address] = process.argv.slice(2);
const connection = rhea.connect({ host, port, reconnect: false });

if (role === "consume") {
  connection.open_receiver(address).on("message", ({ message }) => {
    const record = {
      body: message.body.content.toString("hex"),
      content_type: message.content_type ?? null,
      properties: message.application_properties ?? {},
    };
    console.log(JSON.stringify(record));
  });
} else {
  const records = JSON.parse(fs.readFileSync(0, "utf8"));
  const sender = connection.open_sender(address);
  let unaccepted = records.length;
  process.exitCode = 1;
  sender.once("sendable", () => {
    for (const record of records) {
      sender.send({
        durable: true,
        content_type: record.content_type,
        application_properties: record.properties,
        body: rhea.message.data_section(Buffer.from(record.body, "hex")),
      });
    }
  });
  sender.on("accepted", () => {
    if (--unaccepted) return;
    process.exitCode = 0;
    connection.close();
  });
  sender.on("rejected", ({ delivery }) => {
    throw new Error(JSON.stringify(delivery.remote_state));
  });
}
