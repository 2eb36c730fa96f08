"""Version 1, as release 0.1.0 stores it. It is released, so no field here may change.

The keys are today's class names, which are not stored.
"""

RELEASE = "0.1.0"  # Nodes of that release do not report their release.

# Each structure that the log or a snapshot may hold, with its fields in their order.
FIELDS = {
    "Apply": "changes discard_max",
    "Audit": "entries",
    "AuditEntry": "time_ms node kind tenant user source action outcome",
    "BacklogSnapshot": "end size held chunks parts",
    "Barrier": "",
    "Basic": "username password",
    "Batch": "node boot number commands cost_ns",
    "Bearer": "token",
    "Bind": "consumer tenant queue credit client_id selector owner create replay ticket is_metered",
    "QueueDeclaration": "subscriptions grace_ms",
    "SessionTableSnapshot": "generation counters sessions retained serial",
    "BootSnapshot": "node number next_batch parts part_bytes",
    "CancelReplay": "tenant queue",
    "ChunkSnapshot": "first end held offsets columns dead_letters",
    "Claim": "rule consumer epoch",
    "Close": "client expiry_ms drops_will",
    "ConsumerSnapshot": "node number credit client_id selector epoch in_flight in_flight_bytes "
    "timed timed_since_ms selected ready ticket is_served handed limit",
    "Counters": "received delivered redelivered acknowledged timed_out expired dropped "
    "superseded dead_lettered discarded removed",
    "DeadLetter": "reason queue",
    "DeclaredEvent": "description local topic terms example",
    "DeletePart": "tenant kind name",
    "DeleteQueue": "tenant name",
    "DeleteTenant": "name discard_max",
    "DueWill": "generation user will",
    "Exchanges": "client released begun completed",
    "ForgetSite": "site",
    "Grant": "consumer limit",
    "Import": "tenant site stream number held stamp envelopes large note",
    "InterestHeld": "site incarnation version",
    "Lease": "owner grace_ms ends_ms",
    "Level": "text system level property value default",
    "LinkSettings": "addresses local",
    "Lookup": "receiver path select",
    "Matched": "consumer ranges",
    "Move": "tenant queue queue_id target is_copy messages",
    "MqttSessionSnapshot": "client_id user generation expiry_ms node client left_ms will is_halted "
    "subscriptions incoming outgoing recalled",
    "NodeLost": "node boot",
    "ForwardingFlags": "passed_over is_optional is_retained is_copy",
    "Noted": "tenant revision changes notes",
    "OutboxFlagsSnapshot": "starts kinds notes copies_end",
    "ProducerSequence": "producer sequence floor since_ms",
    "OAuth": "token_url client_id client_secret scope audience credentials_in",
    "OAuthSettings": "audience issuer jwks_url jwks username_claim default_user",
    "IdempotencyKey": "key fingerprint",
    "Open": "client tenant user client_id asked_ms generation clean_start expiry_ms will",
    "Outcome": "sequence count problem incarnation index ordinal queues sites",
    "Part": "data",
    "Policy": "export export_to imports relays compress outbox_max_bytes outbox_max_messages local",
    "Problem": "code message remedy",
    "Profile": "publish subscribe description local",
    "Progress": "event_filtered payload_filtered published posted dead_lettered requests "
    "failed_requests problem problem_ms is_held_up",
    "Publish": "tenant user client_id envelopes numbering mandatory refusal large once sender "
    "source",
    "Purge": "tenant queue",
    "PutLink": "name settings keys",
    "PutPart": "tenant name part based_on",
    "PutPolicy": "policy",
    "PutProfile": "tenant name profile only",
    "PutQueue": "tenant name changes replace",
    "PutReplayLog": "tenant settings",
    "PutTenant": "name settings only",
    "PutUser": "tenant name user only keeps_password",
    "QueueChanges": "access subscriptions max_bytes max_messages add_subscriptions "
    "remove_subscriptions selector overflow order_by_key last_value publishing_paused "
    "delivery_paused ttl_ms max_redeliveries redelivery_delay_ms redelivery_delay_max_ms "
    "ack_timeout_ms dead_letter_queue owner open_to_all local",
    "QueueSnapshot": "name id settings epoch counters lease replay consumers backlog stages "
    "has_leftovers",
    "QueueSettings": "access subscriptions max_bytes max_messages selector overflow order_by_key "
    "last_value publishing_paused delivery_paused ttl_ms max_redeliveries redelivery_delay_ms "
    "redelivery_delay_max_ms ack_timeout_ms dead_letter_queue owner open_to_all local",
    "Recall": "client filter topics serial",
    "Receiver": "description local url method headers secret_headers auth signing_secret ca "
    "timeout_ms retry_delay_ms retry_delay_max_ms max_attempts dead_letter_statuses",
    "Record": "order position size parts expiry_ms is_cleared is_foreign serial",
    "Redeem": "tenant node consumer ticket sequence verdict",
    "Release": "site tenant stream end",
    "Remove": "tenant queue queue_id sequence",
    "Replay": "plan subscriptions selector started_ms log_start log_next log_end start next held "
    "held_bytes failure is_withdrawing is_awaited",
    "ReplayLogSnapshot": "settings trimmed trimmed_ms backlog created_ms",
    "ReplayLogSettings": "max_bytes max_age_ms subscriptions paused local",
    "ReplayPlan": "from_ms after until_ms keep_existing",
    "Replayed": "tenant queue queue_id replay start end matches",
    "Report": "claim finished dead released requests failed_requests problem is_held_up",
    "Retire": "tenant name",
    "Rule": "description local subscriptions queue event_filter lookup payload_filter output "
    "keys before after fields topic_template receiver path headers secret_headers bundle_size "
    "bundle_wait_ms enabled owner",
    "RuleTable": "parts progress seen",
    "SempNotes": "revision kinds",
    "RuleInput": "claim start fates",
    "SendCopies": "site tenant",
    "Sender": "client retain ids halts will",
    "SessionCounters": "expired over_quota deleted discarded_messages wills_published "
    "wills_refused retained_refused",
    "Settle": "consumer epoch verdict ranges",
    "Sighted": "tenant counts",
    "SiteSnapshot": "name incarnation interest interest_version interest_index pieces "
    "holds_version imported missed discarded outboxes notes owed",
    "SiteInterest": "site incarnation base version added removed piece pieces",
    "StagesSnapshot": "ready ranges timetables keys newest",
    "Stamp": "incarnation index ordinal time_ms user client_id",
    "StartReplay": "tenant queue plan",
    "StateSnapshot": "version now_ms incarnations interest_version boots sites tenants producers "
    "producer_clock_ms forgotten_ms policy links history accepted_keys due_wills audit retired "
    "link_keys",
    "Subscribe": "client subscriptions",
    "Subscription": "filter qos no_local retain_as_published wants_retained identifier",
    "Summary": "since_ms last_index messages imports lowest_position",
    "TenantSnapshot": "name settings last_queue_id retired_epoch queues replay_log mqtt "
    "directory rulebook semp_notes first_index",
    "TenantSettings": "max_bytes mqtt_session_expiry_ms mqtt_session_max_bytes "
    "retained_max_messages retained_max_bytes replay_max_bytes max_connections max_publish_rate "
    "max_subscriptions oauth clients_paused local",
    "TopicTemplate": "description local levels",
    "DeliveryAttributes": "keys priorities due_ms expiry_ms",
    "TrimReplayLog": "tenant before_ms",
    "Unbind": "consumer epoch seen is_final",
    "Unsubscribe": "client filters",
    "User": "password_hash publish subscribe queues role enabled profile description local",
    "Will": "envelope delay_ms retain",
}
