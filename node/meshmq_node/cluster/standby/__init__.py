"""A standby: nodes in another region that hold the site's whole log, and can take its place.

The rules for commits and elections are in meshmq_consensus. Here `standby` is what the rest of the
node uses, `lag` and `roles` are the leader's part, and `takeover` is a forced promotion.
"""
