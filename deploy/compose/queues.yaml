# Applied at every region, so each has a copy of every order.
queues:
  orders:
    subscriptions: ["orders/>"]
  payments:
    access: non-exclusive
    subscriptions: ["payments/>"]
