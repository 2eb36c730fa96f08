"""Runs rules, which filter and reshape messages and then republish or post them (docs/rules.md).

supervisor.py keeps a worker (worker.py) for each rule, and the worker consumes the rule's queue.
While it is the active consumer, worker_epoch.py takes each message through the rule's steps, which
pipeline.py has compiled: the event filter, the lookup, the payload filter and the output. The
result goes to republisher.py, which publishes it and acknowledges its source in one command, or to
webhook_sender.py, which bundles it into an HTTP request. Lookups and posts wait in retries.py until
webhook_client.py has sent them successfully. outcome_reporter.py tells the site's log which
messages were posted, filtered out or dead-lettered. Start reading at worker_epoch.py.

Only webhook_client.py, with its helpers oauth.py and responses.py, does I/O or reads a real clock,
so the simulator can run all the rest.
"""
