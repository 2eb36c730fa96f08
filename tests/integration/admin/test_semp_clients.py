"""Real SEMP clients, unchanged. They block, so each runs in a thread."""

import asyncio

import pytest

from tests.support.receivers import serving
from tests.support.semp import PASSWORD, guarded, guarded_node  # noqa: F401

pytestmark = [pytest.mark.system, pytest.mark.asyncio(loop_scope="module")]


async def test_rest_solace_sets_up_a_vpn_and_a_webhook_and_publishes_through_it(node, name):
    import rest_solace

    manager = rest_solace.Manager("admin", PASSWORD, node.host, node.http_port)

    def set_up(port):
        assert manager.get_about_api()["data"]["platform"] == "VMR"
        manager.create_message_vpn(name)
        assert manager.list_message_vpns() == ["default", name]
        assert manager.get_message_vpn_access_info(name)["data"]["accessLevel"] == "read-write"
        manager.update_message_vpn(name, {"maxConnectionCount": 50})
        vpn = manager.get_message_vpn_info(name, select="maxMsgSpoolUsage,maxConnectionCount")
        assert vpn["data"] == {"maxMsgSpoolUsage": 1500, "maxConnectionCount": 50}
        assert manager.list_all_client_profiles(name) == ["default"]
        manager.create_topic_endpoint("e", name)
        manager.auto_rest_messaging_setup_utility(
            name, "q", "orders/>", "point", "consumer", "127.0.0.1", port, "/in"
        )
        manager.restart_rest_delivery_point("point", name)
        manager.update_client_username(name, password="secret")
        publisher = rest_solace.MessagingPublisher(
            f"default@{name}", "secret", node.host, node.http_port
        )
        publisher.persistent_message_for_topic("orders/1", "by topic", throw_exception=True)
        publisher.persistent_message_to_queue("q", "by name", throw_exception=True)

    def tear_down():
        manager.delete_rest_delivery_point("point", name)
        manager.delete_queue_endpoint("q", name)
        manager.delete_message_vpn(name)
        assert not manager.message_vpn_exists(name)

    async with serving() as server:
        await asyncio.to_thread(set_up, server.port)
        posts = await server.has_taken(2)
        assert [each.target for each in posts] == ["/in", "/in"]
        assert b"by topic" in posts[0].body and b"by name" in posts[1].body
        await asyncio.to_thread(tear_down)


def use_generated_client(node, vpn):
    import solace_semp_config as config

    settings = config.Configuration()
    settings.host = f"{node.http_url}/SEMP/v2/config"
    settings.username, settings.password = "admin", PASSWORD
    api = config.AllApi(config.ApiClient(settings))
    assert api.get_about_api().data.platform == "VMR"
    assert api.get_about_user().data.global_access_level == "admin"
    api.create_msg_vpn(config.MsgVpn(msg_vpn_name=vpn, enabled=True))
    for number in range(3):
        api.create_msg_vpn_queue(vpn, config.MsgVpnQueue(queue_name=f"q/{number}", max_ttl=number))
    page = api.get_msg_vpn_queues(vpn, count=1, where=["maxTtl>0"], select=["queueName", "maxTtl"])
    rest = api.get_msg_vpn_queues(vpn, cursor=page.meta.paging.cursor_query)
    assert [each.queue_name for each in page.data + rest.data] == ["q/1", "q/2"]
    queue = api.update_msg_vpn_queue(vpn, "q/1", config.MsgVpnQueue(egress_enabled=True)).data
    assert (queue.max_ttl, queue.egress_enabled) == (1, True)
    assert api.replace_msg_vpn_queue(vpn, "q/1", queue).data == queue
    subscription = config.MsgVpnQueueSubscription(subscription_topic="a/>")
    api.create_msg_vpn_queue_subscription(vpn, "q/1", subscription)
    assert len(api.get_msg_vpn_queue_subscriptions(vpn, "q/1").data) == 1
    api.delete_msg_vpn_queue_subscription(vpn, "q/1", "a/>")
    api.create_msg_vpn_topic_endpoint(vpn, config.MsgVpnTopicEndpoint(topic_endpoint_name="e"))
    api.create_msg_vpn_replay_log(vpn, config.MsgVpnReplayLog(replay_log_name="log"))
    api.create_msg_vpn_acl_profile(vpn, config.MsgVpnAclProfile(acl_profile_name="p"))
    exception = config.MsgVpnAclProfilePublishTopicException(
        publish_topic_exception="a/#", publish_topic_exception_syntax="mqtt"
    )
    api.create_msg_vpn_acl_profile_publish_topic_exception(vpn, "p", exception)
    api.delete_msg_vpn_acl_profile_publish_topic_exception(vpn, "p", "mqtt", "a/#")
    user = config.MsgVpnClientUsername(client_username="u", password="x", acl_profile_name="p")
    assert api.create_msg_vpn_client_username(vpn, user).data.password is None
    point = config.MsgVpnRestDeliveryPoint(rest_delivery_point_name="point")
    api.create_msg_vpn_rest_delivery_point(vpn, point)
    consumer = config.MsgVpnRestDeliveryPointRestConsumer(rest_consumer_name="c")
    made = api.create_msg_vpn_rest_delivery_point_rest_consumer(vpn, "point", consumer)
    assert made.data.remote_port == 8080
    # The client's models validate each value that they are given, so this checks every default.
    for kind in (
        "acl_profile",
        "client_profile",
        "client_username",
        "replay_log",
        "topic_endpoint",
    ):
        assert getattr(api, f"get_msg_vpn_{kind}s")(vpn).data
    whole = api.get_msg_vpn(vpn).data
    assert api.replace_msg_vpn(vpn, whole).data == whole
    api.delete_msg_vpn(vpn)
    with pytest.raises(config.rest.ApiException, match="NOT_FOUND") as raised:
        api.get_msg_vpn(vpn)
    assert raised.value.status == 400


async def test_the_generated_client_manages_every_kind_of_object(node, name):
    await asyncio.to_thread(use_generated_client, node, name)
