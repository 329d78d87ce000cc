// These types must not need the optional peers, which are not installed: pg, @nats-io/transport-node and @nats-io/jetstream.
import { fromNats } from 'millrace/nats';
import { readPostgres } from 'millrace/postgres';

// @ts-expect-error: there is no such field
fromNats<{ id: number }>('nats://localhost', { stream: 'ORDERS' }).subscribe((order) => order.name);

// @ts-expect-error: there is no such field
readPostgres<{ id: number }>('postgres://localhost/shop', { query: 'select 1 as id' }).subscribe((row) => row.name);
