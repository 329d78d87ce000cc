// A NATS source, and PostgreSQL and NATS sinks. The commit of the record with id 3 is left pending.
import * as m from 'millrace';
import { fromNats, writeNats } from 'millrace/nats';
import { readPostgres, writePostgres } from 'millrace/postgres';
import { createBlockingSink, isResumed, SETTINGS } from './common.mjs';

const { FIXTURE_POSTGRES_URL: postgresUrl, FIXTURE_NATS_URL: natsUrl } = process.env;

export default m.job({
  name: 'services',
  settings: { ...SETTINGS, 'checkpoint.interval': '500ms' },
  flow() {
    const rows = m
      .merge(
        readPostgres(postgresUrl, { query: 'SELECT 0 AS id' }),
        fromNats(natsUrl, { stream: 'released-input' }).pipe(m.take(4)),
      )
      .pipe(m.map(({ id }) => ({ id, resumed: isResumed(), detail: { id } })));
    return [
      rows.pipe(createBlockingSink('sink', (records) => records.some(({ id }) => id === 3))),
      rows.pipe(writePostgres(postgresUrl, { table: 'target', upsertOn: 'id' })),
      rows.pipe(writeNats(natsUrl, { subject: 'released-output' })),
    ];
  },
});
