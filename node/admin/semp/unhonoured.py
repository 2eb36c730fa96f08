"""Attributes for what MeshMQ does not have, with the defaults at which they are taken.

A default of None is not shown, and no value is taken: it depends on the broker, or it is a limit
that would not be kept.
"""

from node.admin.semp.attributes import Attribute, fixed

THRESHOLD = {"clearPercent": 60, "setPercent": 80}
SPOOL_THRESHOLD = {"clearPercent": 18, "setPercent": 25}

_RATE_THRESHOLD = {"clearValue": 3_000_000, "setValue": 4_000_000}


def _each(default: object, names: str) -> dict[str, Attribute]:
    return fixed(**dict.fromkeys(names.split(), default))


def _write_only(default: str = "") -> Attribute:
    return Attribute(default, (), is_secret=True)


VPN = {
    **_each(
        "",
        """alias authenticationBasicRadiusDomain authenticationOauthDefaultProfileName
        authenticationOauthDefaultProviderName authorizationProfileName eventLogTag
        replicationBridgeAuthenticationBasicClientUsername""",
    ),
    **_each(
        True,
        """allowDmqEligibleEndpointOverrideEnabled authenticationBasicEnabled
        authenticationClientCertValidateDateEnabled bridgingTlsServerCertValidateDateEnabled
        bridgingTlsServerCertValidateNameEnabled distributedCacheManagementEnabled
        eventPublishTopicFormatSmfEnabled replicationQueueRejectMsgToSenderOnDiscardEnabled
        restTlsServerCertValidateDateEnabled restTlsServerCertValidateNameEnabled
        sempOverMsgBusEnabled""",
    ),
    **_each(
        False,
        """authenticationClientCertAllowApiProvidedUsernameEnabled
        authenticationClientCertCertificateMatchingRulesEnabled
        authenticationKerberosAllowApiProvidedUsernameEnabled authenticationKerberosEnabled
        authorizationLdapTrimClientUsernameDomainEnabled
        bridgingTlsServerCertEnforceTrustedCommonNameEnabled eventPublishClientEnabled
        eventPublishMsgVpnEnabled eventPublishTopicFormatMqttEnabled jndiEnabled
        replicationBridgeCompressedDataEnabled replicationBridgeTlsEnabled replicationEnabled
        replicationRejectMsgWhenSyncIneligibleEnabled
        restTlsServerCertEnforceTrustedCommonNameEnabled sempOverMsgBusAdminClientEnabled
        sempOverMsgBusAdminDistributedCacheEnabled sempOverMsgBusAdminEnabled
        sempOverMsgBusShowEnabled tlsAllowDowngradeToPlainTextEnabled""",
    ),
    **_each(3, "bridgingTlsServerCertMaxChainDepth replicationBridgeRetryDelay"),
    **_each(
        THRESHOLD,
        """eventConnectionCountThreshold eventEgressFlowCountThreshold eventEndpointCountThreshold
        eventIngressFlowCountThreshold eventMsgSpoolUsageThreshold
        eventServiceAmqpConnectionCountThreshold eventServiceMqttConnectionCountThreshold
        eventServiceRestIncomingConnectionCountThreshold eventServiceSmfConnectionCountThreshold
        eventServiceWebConnectionCountThreshold eventSubscriptionCountThreshold
        eventTransactedSessionCountThreshold eventTransactionCountThreshold""",
    ),
    **_each(
        None,
        """authenticationClientCertMaxChainDepth restTlsServerCertMaxChainDepth
        maxEgressFlowCount maxEndpointCount maxIngressFlowCount
        maxKafkaBrokerConnectionCount maxTransactedSessionCount maxTransactionCount
        serviceAmqpMaxConnectionCount serviceMqttMaxConnectionCount
        serviceRestIncomingMaxConnectionCount serviceRestOutgoingMaxConnectionCount
        serviceSmfMaxConnectionCount serviceWebMaxConnectionCount""",
    ),
    **_each(
        0,
        """serviceAmqpPlainTextListenPort serviceAmqpTlsListenPort serviceMqttPlainTextListenPort
        serviceMqttTlsListenPort serviceMqttTlsWebSocketListenPort
        serviceMqttWebSocketListenPort serviceRestIncomingPlainTextListenPort
        serviceRestIncomingTlsListenPort""",
    ),
    **_each(
        "when-enabled-in-message-vpn",
        """serviceMqttAuthenticationClientCertRequest
        serviceRestIncomingAuthenticationClientCertRequest
        serviceWebAuthenticationClientCertRequest""",
    ),
    **fixed(
        authenticationBasicProfileName="default",
        authenticationClientCertRevocationCheckMode="allow-valid",
        authenticationClientCertUsernameSource="common-name",
        authorizationLdapGroupMembershipAttributeName="memberOf",
        authorizationType="internal",
        eventEgressMsgRateThreshold=_RATE_THRESHOLD,
        eventIngressMsgRateThreshold=_RATE_THRESHOLD,
        eventLargeMsgThreshold=1024,
        eventPublishSubscriptionMode="off",
        mqttRetainMaxMemory=-1,
        replicationAckPropagationIntervalMsgCount=20,
        replicationBridgeAuthenticationScheme="basic",
        replicationBridgeEgressFlowWindowSize=255,
        replicationBridgeUnidirectionalClientProfileName="#client-profile",
        replicationQueueMaxMsgSpoolUsage=60000,
        replicationRole="standby",
        replicationTransactionMode="async",
        serviceRestIncomingAuthorizationHeaderHandling="drop",
        serviceRestMode="messaging",
    ),
    "replicationBridgeAuthenticationBasicPassword": _write_only(),
    "replicationBridgeAuthenticationClientCertContent": _write_only(),
    "replicationBridgeAuthenticationClientCertPassword": _write_only(),
    "replicationEnabledQueueBehavior": _write_only("fail-on-existing-queue"),
}
CLIENT_PROFILE = {
    **_each(
        False,
        """allowBridgeConnectionsEnabled allowCutThroughForwardingEnabled
        allowTransactedSessionsEnabled elidingEnabled
        rejectMsgToSenderOnNoSubscriptionMatchEnabled
        replicationAllowClientConnectWhenStandbyEnabled serviceSmfMinKeepaliveEnabled""",
    ),
    **_each(
        "",
        """apiQueueManagementCopyFromOnCreateName apiQueueManagementCopyFromOnCreateTemplateName
        apiTopicEndpointManagementCopyFromOnCreateName
        apiTopicEndpointManagementCopyFromOnCreateTemplateName""",
    ),
    **_each(256, "elidingMaxTopicCount maxMsgsPerTransaction tcpMaxWindowSize"),
    **_each(
        THRESHOLD,
        """eventConnectionCountPerClientUsernameThreshold eventEgressFlowCountThreshold
        eventEndpointCountPerClientUsernameThreshold eventIngressFlowCountThreshold
        eventServiceSmfConnectionCountPerClientUsernameThreshold
        eventServiceWebConnectionCountPerClientUsernameThreshold eventSubscriptionCountThreshold
        eventTransactedSessionCountThreshold eventTransactionCountThreshold""",
    ),
    **_each(
        None,
        """maxAmqpLinkCount maxEgressFlowCount maxEndpointCountPerClientUsername maxIngressFlowCount
        maxConnectionCountPerClientUsername maxSubscriptionCount maxTransactionCount
        serviceSmfMaxConnectionCountPerClientUsername serviceWebMaxPayload
        serviceWebMaxConnectionCountPerClientUsername""",
    ),
    **_each(
        20000,
        """queueControl1MaxDepth queueDirect1MaxDepth queueDirect2MaxDepth queueDirect3MaxDepth
        queueGuaranteed1MaxDepth""",
    ),
    **_each(
        4,
        """queueControl1MinMsgBurst queueDirect1MinMsgBurst queueDirect2MinMsgBurst
        queueDirect3MinMsgBurst""",
    ),
    **fixed(
        allowGuaranteedEndpointCreateDurability="all",
        compressionEnabled=True,
        elidingDelay=0,
        eventClientProvisionedEndpointSpoolUsageThreshold=SPOOL_THRESHOLD,
        maxTransactedSessionCount=10,
        queueGuaranteed1MinMsgBurst=255,
        serviceMinKeepaliveTimeout=30,
        serviceWebInactiveTimeout=30,
        tcpCongestionWindowSize=2,
        tcpKeepaliveCount=5,
        tcpKeepaliveIdleTime=3,
        tcpKeepaliveInterval=1,
        tcpMaxSegmentSize=1460,
        tlsAllowDowngradeToPlainTextEnabled=True,
    ),
}
REST_CONSUMER = {
    **_each(
        "",
        """authenticationAwsAccessKeyId authenticationAwsRegion authenticationAwsService
        authenticationOauthClientProxyName authenticationOauthJwtProxyName
        authenticationOauthJwtTokenEndpoint localInterface proxyName""",
    ),
    **fixed(
        authenticationOauthClientTokenExpiryDefault=900,
        authenticationOauthJwtTokenExpiryDefault=900,
        tlsCipherSuiteList="default",
    ),
    "authenticationAwsSecretAccessKey": _write_only(),
    "authenticationClientCertContent": _write_only(),
    "authenticationClientCertPassword": _write_only(),
    "authenticationOauthJwtSecretKey": _write_only(),
}
