// Makes the three members a replica set unless they are one, and ends once mongo1 takes writes.

if (!db.hello().setName) {
  rs.initiate({
    _id: "rs0",
    members: [
      // The primary whenever it is up, since it is the member that the host can reach.
      { _id: 0, host: "mongo1:27017", priority: 2 },
      { _id: 1, host: "mongo2:27017" },
      { _id: 2, host: "mongo3:27017" },
    ],
  });
}

const deadline = Date.now() + 120_000;
while (!db.hello().isWritablePrimary) {
  if (Date.now() > deadline) throw new Error("mongo1 has not become the primary");
  sleep(500);
}
