"""SEMP's attributes and objects for features that MeshMQ does not have.

A value that only tunes performance is accepted, ignored and read back. A value that would restrict
access, or promise to keep messages, is refused: such an attribute is `fixed` at its default, or
lists the values that it accepts.
"""

from meshmq_node.admin.semp.attributes import Attribute, fixed, ignored, one_of, text
from meshmq_node.admin.semp.kinds import UnsupportedCollection

THRESHOLD = {"clearPercent": 60, "setPercent": 80}
SPOOL_THRESHOLD = {"clearPercent": 18, "setPercent": 25}

_RATE_THRESHOLD = {"clearValue": 3_000_000, "setValue": 4_000_000}
# Such a value is accepted, but never stored or shown.
_WRITE_ONLY = text(maximum=32_768, is_secret=True)
_CHAIN_DEPTH = Attribute(3, minimum=3, maximum=8, advice="MeshMQ does not limit a chain's depth.")


def _ignored_each(default: object, names: str) -> dict[str, Attribute]:
    return ignored(**dict.fromkeys(names.split(), default))


def _quotas(default: int, names: str) -> dict[str, Attribute]:
    """A quota is ignored, but 0 is refused, because it is meant to keep every client out."""
    advice = "MeshMQ would not enforce 0. To keep a client out, disable its username."
    return dict.fromkeys(names.split(), Attribute(default, minimum=1, advice=advice))


VPN = {
    **_ignored_each(
        "",
        """alias authenticationBasicRadiusDomain authenticationOauthDefaultProfileName
        authenticationOauthDefaultProviderName authorizationProfileName eventLogTag
        replicationBridgeAuthenticationBasicClientUsername""",
    ),
    **_ignored_each(
        True,
        """allowDmqEligibleEndpointOverrideEnabled
        authenticationClientCertValidateDateEnabled bridgingTlsServerCertValidateDateEnabled
        bridgingTlsServerCertValidateNameEnabled distributedCacheManagementEnabled
        eventPublishTopicFormatSmfEnabled replicationQueueRejectMsgToSenderOnDiscardEnabled
        restTlsServerCertValidateDateEnabled restTlsServerCertValidateNameEnabled
        sempOverMsgBusEnabled""",
    ),
    **_ignored_each(
        False,
        """authenticationClientCertAllowApiProvidedUsernameEnabled
        authenticationKerberosAllowApiProvidedUsernameEnabled authenticationKerberosEnabled
        authorizationLdapTrimClientUsernameDomainEnabled
        bridgingTlsServerCertEnforceTrustedCommonNameEnabled eventPublishClientEnabled
        eventPublishMsgVpnEnabled eventPublishTopicFormatMqttEnabled jndiEnabled
        replicationBridgeCompressedDataEnabled replicationBridgeTlsEnabled
        replicationRejectMsgWhenSyncIneligibleEnabled sempOverMsgBusAdminClientEnabled
        sempOverMsgBusAdminDistributedCacheEnabled sempOverMsgBusAdminEnabled
        sempOverMsgBusShowEnabled tlsAllowDowngradeToPlainTextEnabled""",
    ),
    **_ignored_each(3, "bridgingTlsServerCertMaxChainDepth replicationBridgeRetryDelay"),
    **_ignored_each(
        THRESHOLD,
        """eventConnectionCountThreshold eventEgressFlowCountThreshold eventEndpointCountThreshold
        eventIngressFlowCountThreshold eventMsgSpoolUsageThreshold
        eventServiceAmqpConnectionCountThreshold eventServiceMqttConnectionCountThreshold
        eventServiceRestIncomingConnectionCountThreshold eventServiceSmfConnectionCountThreshold
        eventServiceWebConnectionCountThreshold eventSubscriptionCountThreshold
        eventTransactedSessionCountThreshold eventTransactionCountThreshold""",
    ),
    **_ignored_each(
        0,
        """maxKafkaBrokerConnectionCount
        serviceAmqpPlainTextListenPort serviceAmqpTlsListenPort serviceMqttPlainTextListenPort
        serviceMqttTlsListenPort serviceMqttTlsWebSocketListenPort
        serviceMqttWebSocketListenPort serviceRestIncomingPlainTextListenPort
        serviceRestIncomingTlsListenPort""",
    ),
    **_quotas(
        1000, "maxEgressFlowCount maxEndpointCount maxIngressFlowCount maxTransactedSessionCount"
    ),
    **_quotas(5000, "maxTransactionCount"),
    **_quotas(
        200_000,
        """serviceAmqpMaxConnectionCount serviceMqttMaxConnectionCount
        serviceRestIncomingMaxConnectionCount serviceSmfMaxConnectionCount
        serviceWebMaxConnectionCount""",
    ),
    **_quotas(30_000, "serviceRestOutgoingMaxConnectionCount"),
    **ignored(
        authenticationBasicProfileName="default",
        authorizationLdapGroupMembershipAttributeName="memberOf",
        eventEgressMsgRateThreshold=_RATE_THRESHOLD,
        eventIngressMsgRateThreshold=_RATE_THRESHOLD,
        eventLargeMsgThreshold=1024,
        eventPublishSubscriptionMode="off",
        replicationAckPropagationIntervalMsgCount=20,
        replicationBridgeAuthenticationScheme="basic",
        replicationBridgeEgressFlowWindowSize=255,
        replicationBridgeUnidirectionalClientProfileName="#client-profile",
        replicationQueueMaxMsgSpoolUsage=60000,
        replicationRole="standby",
        replicationTransactionMode="async",
        serviceRestIncomingAuthorizationHeaderHandling="drop",
    ),
    "mqttRetainMaxMemory": Attribute(-1, minimum=-1),
    "replicationBridgeAuthenticationBasicPassword": _WRITE_ONLY,
    "replicationBridgeAuthenticationClientCertContent": _WRITE_ONLY,
    "replicationBridgeAuthenticationClientCertPassword": _WRITE_ONLY,
    "replicationEnabledQueueBehavior": _WRITE_ONLY,
    **fixed(
        authenticationBasicEnabled=True,
        authenticationClientCertCertificateMatchingRulesEnabled=False,
        authenticationClientCertUsernameSource="common-name",
        authorizationType="internal",
        restTlsServerCertEnforceTrustedCommonNameEnabled=False,
    ),
    "authenticationClientCertMaxChainDepth": _CHAIN_DEPTH,
    "restTlsServerCertMaxChainDepth": _CHAIN_DEPTH,
    "authenticationClientCertRevocationCheckMode": one_of(
        "allow-valid", "allow-unknown", "allow-all"
    ),
    **{
        f"service{each}AuthenticationClientCertRequest": one_of(
            "when-enabled-in-message-vpn", "always"
        )
        for each in ("Mqtt", "RestIncoming", "Web")
    },
    "replicationEnabled": one_of(False, advice="No copy would be kept at another site."),
    "serviceRestMode": one_of("messaging", advice="Requests would not reach gateway topics."),
}
CLIENT_PROFILE = {
    **_ignored_each(
        False,
        """allowBridgeConnectionsEnabled allowCutThroughForwardingEnabled elidingEnabled
        replicationAllowClientConnectWhenStandbyEnabled serviceSmfMinKeepaliveEnabled""",
    ),
    **_ignored_each(
        "",
        """apiQueueManagementCopyFromOnCreateName apiQueueManagementCopyFromOnCreateTemplateName
        apiTopicEndpointManagementCopyFromOnCreateName
        apiTopicEndpointManagementCopyFromOnCreateTemplateName""",
    ),
    **_ignored_each(256, "elidingMaxTopicCount tcpMaxWindowSize"),
    **_ignored_each(
        THRESHOLD,
        """eventConnectionCountPerClientUsernameThreshold eventEgressFlowCountThreshold
        eventEndpointCountPerClientUsernameThreshold eventIngressFlowCountThreshold
        eventServiceSmfConnectionCountPerClientUsernameThreshold
        eventServiceWebConnectionCountPerClientUsernameThreshold eventSubscriptionCountThreshold
        eventTransactedSessionCountThreshold eventTransactionCountThreshold""",
    ),
    **_ignored_each(
        20000,
        """queueControl1MaxDepth queueDirect1MaxDepth queueDirect2MaxDepth queueDirect3MaxDepth
        queueGuaranteed1MaxDepth""",
    ),
    **_ignored_each(
        4,
        """queueControl1MinMsgBurst queueDirect1MinMsgBurst queueDirect2MinMsgBurst
        queueDirect3MinMsgBurst""",
    ),
    **_quotas(
        200_000,
        """maxConnectionCountPerClientUsername serviceSmfMaxConnectionCountPerClientUsername
        serviceWebMaxConnectionCountPerClientUsername""",
    ),
    **_quotas(146_625, "maxAmqpLinkCount"),
    **_quotas(256, "maxMsgsPerTransaction"),
    **_quotas(500_000, "maxSubscriptionCount"),
    **ignored(
        compressionEnabled=True,
        elidingDelay=0,
        eventClientProvisionedEndpointSpoolUsageThreshold=SPOOL_THRESHOLD,
        queueGuaranteed1MinMsgBurst=255,
        serviceMinKeepaliveTimeout=30,
        serviceWebInactiveTimeout=30,
        serviceWebMaxPayload=1_000_000,
        tcpCongestionWindowSize=2,
        tcpKeepaliveCount=5,
        tcpKeepaliveIdleTime=3,
        tcpKeepaliveInterval=1,
        tcpMaxSegmentSize=1460,
        tlsAllowDowngradeToPlainTextEnabled=True,
    ),
}
REST_CONSUMER = {
    **_ignored_each(
        "",
        """authenticationAwsAccessKeyId authenticationAwsRegion authenticationAwsService
        authenticationOauthJwtProxyName authenticationOauthJwtTokenEndpoint""",
    ),
    **ignored(
        authenticationOauthClientTokenExpiryDefault=900,
        authenticationOauthJwtTokenExpiryDefault=900,
        outgoingConnectionCount=3,
    ),
    **fixed(
        authenticationOauthClientProxyName="",
        localInterface="",
        proxyName="",
        tlsCipherSuiteList="default",
    ),
    # These are refused, because the delivery point's note would store secrets that are never used.
    **dict.fromkeys(
        (
            "authenticationAwsSecretAccessKey",
            "authenticationClientCertContent",
            "authenticationClientCertPassword",
            "authenticationOauthJwtSecretKey",
        ),
        Attribute("", (), is_secret=True),
    ),
}
CONNECTION_FACTORY = {
    **_ignored_each("", "clientDescription clientId"),
    **_ignored_each(
        False,
        """allowDuplicateClientIdEnabled dtoSendEnabled dynamicEndpointCreateDurableEnabled
        messagingDefaultDmqEligibleEnabled messagingDefaultElidingEligibleEnabled
        messagingJmsxUserIdEnabled transportMsgCallbackOnIoThreadEnabled
        transportOptimizeDirectEnabled xaEnabled""",
    ),
    **_ignored_each(
        True,
        """dtoReceiveOverrideEnabled dynamicEndpointRespectTtlEnabled
        messagingTextInXmlPayloadEnabled transportDirectTransportEnabled transportKeepaliveEnabled
        transportTcpNoDelayEnabled""",
    ),
    **_ignored_each(1, "dtoReceiveSubscriberLocalPriority dtoReceiveSubscriberNetworkPriority"),
    **_ignored_each(
        3000,
        """guaranteedReceiveReconnectRetryWait transportKeepaliveInterval
        transportReconnectRetryWait""",
    ),
    **_ignored_each(65_536, "transportReceiveBufferSize transportSendBufferSize"),
    **ignored(
        guaranteedReceiveAckTimeout=1000,
        guaranteedReceiveWindowSize=18,
        guaranteedReceiveWindowSizeAckThreshold=60,
        guaranteedSendAckTimeout=2000,
        guaranteedSendWindowSize=255,
        messagingDefaultDeliveryMode="persistent",
        messagingPayloadCompressionLevel=0,
        transportConnectTimeout=30_000,
        transportKeepaliveCount=3,
        transportReadTimeout=10_000,
    ),
    "guaranteedReceiveReconnectRetryCount": Attribute(-1, minimum=-1),
    "transportCompressionLevel": Attribute(-1, minimum=-1),
    "transportConnectRetryCount": Attribute(0, minimum=-1),
    "transportConnectRetryPerHostCount": Attribute(0, minimum=-1),
    "transportPort": Attribute(-1, minimum=-1),
    "transportReconnectRetryCount": Attribute(3, minimum=-1),
}

_USE_TOKENS = "Set the tenant's oauth through /api/v1."
_USE_LINKS = "Messages would not be carried. Link sites through /api/v1."
_NO_KAFKA = "Messages would not be carried to or from Kafka."
KINDS = (
    UnsupportedCollection("authenticationOauthProfiles", ("oauthProfileName",), _USE_TOKENS),
    UnsupportedCollection("authenticationOauthProviders", ("oauthProviderName",), _USE_TOKENS),
    UnsupportedCollection("bridges", ("bridgeName", "bridgeVirtualRouter"), _USE_LINKS),
    UnsupportedCollection(
        "certMatchingRules", ("ruleName",), "A certificate's common name is its user."
    ),
    UnsupportedCollection(
        "distributedCaches", ("cacheName",), "Use a last-value queue, or retained messages."
    ),
    UnsupportedCollection("dmrBridges", ("remoteNodeName",), _USE_LINKS),
    UnsupportedCollection("kafkaReceivers", ("kafkaReceiverName",), _NO_KAFKA),
    UnsupportedCollection("kafkaSenders", ("kafkaSenderName",), _NO_KAFKA),
    UnsupportedCollection(
        "mqttSessions",
        ("mqttSessionClientId", "mqttSessionVirtualRouter"),
        "A session keeps messages only once its client has subscribed. Use a queue.",
    ),
    UnsupportedCollection(
        "replicatedTopics", ("replicatedTopic",), "No copy would be kept at another site."
    ),
)
