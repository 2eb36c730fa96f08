/*
 * AMQP 0-9-1 for eventload.c, which includes this file.
 *
 * Publishers send to one durable topic exchange, with confirms. Each subscriber consumes a durable
 * quorum queue of its own, and acknowledges every delivery by itself, as most applications do.
 * A connection has one channel and no heartbeats, so the frames of a message are always adjacent.
 */
#define METHOD(class, method) ((class) << 16 | (method))

enum { METHOD_FRAME = 1, HEADER_FRAME, BODY_FRAME, FRAME_END = 0xCE };
enum { FRAME_HEAD = 7, FRAME_MAX = 1 << 17, BODY_PIECE = FRAME_MAX - FRAME_HEAD - 1 };
enum { BASIC = 60, CONTENT_HEAD = 12, PROPERTIES_MAX = 512, HEADER_COUNT = 3 };
enum {
    CONNECTION_START_OK = METHOD(10, 11), CONNECTION_TUNE_OK = METHOD(10, 31),
    CONNECTION_OPEN = METHOD(10, 40),     CONNECTION_CLOSE = METHOD(10, 50),
    CHANNEL_OPEN = METHOD(20, 10),        CHANNEL_CLOSE = METHOD(20, 40),
    EXCHANGE_DECLARE = METHOD(40, 10),    EXCHANGE_DELETE = METHOD(40, 20),
    QUEUE_DECLARE = METHOD(50, 10),       QUEUE_BIND = METHOD(50, 20),
    QUEUE_DELETE = METHOD(50, 40),        BASIC_QOS = METHOD(60, 10),
    BASIC_CONSUME = METHOD(60, 20),       BASIC_CANCEL = METHOD(60, 30),
    BASIC_PUBLISH = METHOD(60, 40),       BASIC_DELIVER = METHOD(60, 60),
    BASIC_ACK = METHOD(60, 80),           BASIC_NACK = METHOD(60, 120),
    CONFIRM_SELECT = METHOD(85, 10),
};
enum { DURABLE = 2 };

typedef struct { const uint8_t *at, *end; } Span;

/* A message's encoded properties. Header k runs from headers[k] to headers[k + 1]. */
typedef struct { uint8_t bytes[PROPERTIES_MAX], *headers[HEADER_COUNT + 1], *end; } Properties;

/* ---- Fields ------------------------------------------------------------- */

static uint8_t *set_integer(uint8_t *p, uint64_t value, int size)
{
    while (size--)
        *p++ = value >> 8 * size;
    return p;
}

/* The length takes one byte in a short string, and four in a long one. */
static uint8_t *set_string(uint8_t *p, const char *text, int length_size)
{
    return mempcpy(set_integer(p, strlen(text), length_size), text, strlen(text));
}

static uint8_t *set_text_field(uint8_t *p, const char *name, const char *value)
{
    return set_string(set_integer(set_string(p, name, 1), 'S', 1), value, 4);
}

static Span take(Span *s, size_t size)
{
    if (size > (size_t)(s->end - s->at))
        fail("a malformed frame");
    s->at += size;
    return (Span){ s->at - size, s->at };
}

static uint64_t take_integer(Span *s, int size)
{
    uint64_t value = 0;
    for (Span bytes = take(s, size); bytes.at < bytes.end; bytes.at++)
        value = value << 8 | *bytes.at;
    return value;
}

static Span take_string(Span *s) { return take(s, take_integer(s, 1)); }

static bool take_same(Span *s, const uint8_t *from, const uint8_t *to)
{
    return !memcmp(take(s, to - from).at, from, to - from);
}

/* ---- Properties. Like the topic, they follow from the publisher and the number. ---- */

static void make_properties(Properties *made, Stamp s)
{
    char id[48], trace[] = "00-4bf92f3577b34da6a3ce929d00000000-00f067aa00000000-01";
    uint32_t h = mix(s.publisher, s.number);
    for (int i = 0; i < 8; i++, h >>= 4)
        trace[27 + i] = trace[51 - i] = "0123456789abcdef"[h & 15];
    char *end = put_number(stpcpy(stpcpy(id, run), "-order-"), s.publisher);
    *put_number(stpcpy(end, "-"), s.number) = 0;

    /* The flags: content type, headers, delivery mode, message id, timestamp and app id. */
    uint8_t *p = set_integer(made->bytes, 0xB0C8, 2);
    p = made->headers[0] = set_string(p, "application/json", 1) + 4;
    p = made->headers[1] = set_text_field(p, "traceparent", trace);
    p = made->headers[2] = set_text_field(p, "source", "/sales/order-service");
    p = made->headers[3] = set_integer(set_integer(set_string(p, "attempt", 1), 'I', 1), 1, 4);
    set_integer(made->headers[0] - 4, p - made->headers[0], 4);
    p = set_string(set_integer(p, 2, 1), id, 1);
    p = set_integer(p, 1800000000 + s.number / 1000, 8);
    made->end = set_string(p, "order-service", 1);
}

/* A broker may reorder the headers, and add its own. */
static void check_properties(Span got, Stamp s)
{
    Properties made;
    make_properties(&made, s);
    bool is_same = take_same(&got, made.bytes, made.headers[0] - 4);
    Span table = take(&got, is_same ? take_integer(&got, 4) : 0);
    for (int k = 0; k < HEADER_COUNT; k++)
        is_same = is_same && memmem(table.at, table.end - table.at, made.headers[k],
                                    made.headers[k + 1] - made.headers[k]);
    if (!is_same || !take_same(&got, made.headers[HEADER_COUNT], made.end))
        fail("changed properties");
}

/* ---- Writing ------------------------------------------------------------ */

static void amqp_frame_head(Conn *c, int type, int channel, size_t size)
{
    uint8_t head[FRAME_HEAD] = { type, 0, channel };
    set_integer(head + 3, size, 4);
    put(c, head, sizeof head);
}

/*
 * Writes a method. Each letter of `fields` is an argument: 1, 2, 4 or 8 for an integer of that
 * size, s for a short string, and L for a long string or a table, as a pointer and a size.
 */
static void amqp_method(Conn *c, int method, const char *fields, ...)
{
    uint8_t payload[2048], *p = set_integer(payload, method, 4);
    va_list args;
    va_start(args, fields);
    for (; *fields; fields++)
        if (*fields == 's') {
            p = set_string(p, va_arg(args, const char *), 1);
        } else if (*fields == 'L') {
            const void *bytes = va_arg(args, const void *);
            int size = va_arg(args, int);
            p = mempcpy(set_integer(p, size, 4), bytes, size);
        } else {
            uint64_t value = *fields == '8' ? va_arg(args, uint64_t) : va_arg(args, unsigned);
            p = set_integer(p, value, *fields - '0');
        }
    va_end(args);
    amqp_frame_head(c, METHOD_FRAME, method >= CHANNEL_OPEN, p - payload);
    *p++ = FRAME_END;
    put(c, payload, p - payload);
}

static void amqp_publish(Conn *c, const char *key, Stamp s, size_t size)
{
    Properties made;
    uint8_t head[CONTENT_HEAD] = { 0, BASIC };
    make_properties(&made, s);
    set_integer(head + 4, size, 8);
    amqp_method(c, BASIC_PUBLISH, "2ss1", 0, run, key, 0);
    amqp_frame_head(c, HEADER_FRAME, 1, sizeof head + (made.end - made.bytes));
    put(c, head, sizeof head);
    put(c, made.bytes, made.end - made.bytes);
    put_u8(c, FRAME_END);
    for (size_t at = 0; at < size; at += BODY_PIECE) {
        size_t piece = size - at < BODY_PIECE ? size - at : BODY_PIECE, stamp = at ? 0 : sizeof s;
        amqp_frame_head(c, BODY_FRAME, 1, piece);
        put(c, &s, stamp);
        put(c, pattern + (at + stamp - sizeof s), piece - stamp);
        put_u8(c, FRAME_END);
    }
    *reserve(&c->unconfirmed, 1) = true;
    c->unconfirmed.len++;
}

/* ---- Reading ------------------------------------------------------------ */

/* Returns false if the frame is not all here yet. */
static bool take_frame(Span *input, unsigned type, Span *payload)
{
    Span rest = *input;
    if (rest.end - rest.at < FRAME_HEAD)
        return false;
    if (take_integer(&rest, 3) >> 16 != type)
        fail("an unexpected frame");
    size_t size = take_integer(&rest, 4);
    if ((size_t)(rest.end - rest.at) <= size)
        return false;
    *payload = take(&rest, size);
    if (take_integer(&rest, 1) != FRAME_END)
        fail("a malformed frame");
    *input = rest;
    return true;
}

static bool amqp_on_deliver(Conn *c, Span method, Span *input)
{
    static Buffer body;
    Span header, piece;
    if (!take_frame(input, HEADER_FRAME, &header))
        return false;
    take(&header, 4);
    size_t size = take_integer(&header, 8);
    for (body.len = 0; body.len < size; body.len += piece.end - piece.at) {
        if (!take_frame(input, BODY_FRAME, &piece))
            return false;
        memcpy(reserve(&body, piece.end - piece.at), piece.at, piece.end - piece.at);
    }
    take_string(&method); /* The consumer's tag. */
    uint64_t tag = take_integer(&method, 8);
    take(&method, 1); /* A repeat shows in the message's number, with or without this flag. */
    Span exchange = take_string(&method), key = take_string(&method);
    if (exchange.at + strlen(run) != exchange.end || memcmp(exchange.at, run, strlen(run)))
        fail("a wrong exchange");
    on_delivery(c, key.at, key.end - key.at, body.data, body.len);
    check_properties(header, *(Stamp *)body.data);
    amqp_method(c, BASIC_ACK, "81", tag, 0);
    return true;
}

/* Messages for different queues may be confirmed out of order. */
static void amqp_on_confirm(Conn *c, Span method)
{
    Buffer *open = &c->unconfirmed;
    uint64_t last = take_integer(&method, 8) - 1 - (c->sent - open->len);
    bool is_multiple = take_integer(&method, 1) & 1;
    if (last >= open->len || (!is_multiple && !open->data[last]))
        fail("a confirm of nothing");
    for (uint64_t i = is_multiple ? 0 : last; i <= last; i++)
        if (open->data[i]) {
            open->data[i] = false;
            on_ack(c);
        }
    const uint8_t *first = memchr(open->data, true, open->len);
    consume(open, first ? (size_t)(first - open->data) : open->len);
}

static size_t amqp_parse(Conn *c, const uint8_t *p, size_t available)
{
    Span input = { p, p + available }, method;
    if (!take_frame(&input, METHOD_FRAME, &method))
        return 0;
    switch (take_integer(&method, 4)) {
    case BASIC_DELIVER:
        if (!amqp_on_deliver(c, method, &input))
            return 0;
        break;
    case BASIC_ACK:
        amqp_on_confirm(c, method);
        break;
    case BASIC_NACK:
        fail("a message was refused");
    case CHANNEL_CLOSE:
    case CONNECTION_CLOSE:
        take(&method, 2);
        Span why = take_string(&method);
        fprintf(stderr, "%.*s\n", (int)(why.end - why.at), why.at);
        fail("the broker closed a channel or a connection");
    default:
        if (c->replies_due-- <= 0)
            fail("an unexpected method");
    }
    return input.at - p;
}

/* ---- Setting up and tearing down ---------------------------------------- */

static void await_reply(Conn *c)
{
    c->replies_due++;
    await_replies(c);
}

#define amqp_call(c, ...) (amqp_method(c, __VA_ARGS__), await_reply(c))

/* The result is valid until the next call. */
static const char *queue_of(int subscriber)
{
    static char name[32];
    sprintf(name, "%s-org%d", run, subscriber);
    return name;
}

static void amqp_open(Conn *c)
{
    char login[256];
    int size = snprintf(login, sizeof login, "%c%s%c%s", 0, opt.user ? opt.user : "guest", 0,
                        opt.password ? opt.password : "guest");
    if (size >= (int)sizeof login)
        fail("an argument is too long");
    put(c, "AMQP\0\0\x09\x01", 8);
    await_reply(c);
    amqp_call(c, CONNECTION_START_OK, "4sLs", 0, "PLAIN", login, size, "en_US");
    amqp_method(c, CONNECTION_TUNE_OK, "242", 1, FRAME_MAX, 0);
    amqp_call(c, CONNECTION_OPEN, "ss1", "/", "", 0);
    amqp_call(c, CHANNEL_OPEN, "s", "");
    amqp_call(c, EXCHANGE_DECLARE, "2ss14", 0, run, "topic", DURABLE, 0);
}

static void amqp_declare(Conn *c, int subscriber)
{
    uint8_t table[64];
    int size = set_text_field(table, "x-queue-type", "quorum") - table;
    amqp_call(c, QUEUE_DECLARE, "2s1L", 0, queue_of(subscriber), DURABLE, table, size);
    amqp_call(c, QUEUE_BIND, "2sss14", 0, queue_of(subscriber), run, filter_of(subscriber), 0, 0);
}

/* Subscribers go first, since RabbitMQ leads a queue from the node at which it was declared. */
static void amqp_set_up(void)
{
    for (int k = 0; k < opt.subscribers; k++) {
        Conn *c = &conns[opt.publishers + k];
        amqp_open(c);
        amqp_declare(c, k);
        amqp_call(c, BASIC_QOS, "421", 0, (unsigned)opt.prefetch, 0);
        amqp_call(c, BASIC_CONSUME, "2ss14", 0, queue_of(k), "worker", 0, 0);
    }
    for (int n = 0; n < opt.publishers; n++) {
        amqp_open(&conns[n]);
        /* Declaring again through each node makes sure that it knows every binding. */
        for (int k = 0; n < address_count(opt.pub) && k < opt.subscribers; k++)
            amqp_declare(&conns[n], k);
        amqp_call(&conns[n], CONFIRM_SELECT, "1", 0);
    }
}

static void amqp_tear_down(void)
{
    for (int k = 0; k < opt.subscribers; k++) {
        amqp_call(&conns[opt.publishers + k], BASIC_CANCEL, "s1", "worker", 0);
        amqp_call(&conns[opt.publishers + k], QUEUE_DELETE, "2s1", 0, queue_of(k), 0);
    }
    amqp_call(conns, EXCHANGE_DELETE, "2s1", 0, run, 0);
}
