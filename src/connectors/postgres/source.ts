/** PostgreSQL query source. With `splitBy`, each split is a range of that column, and all splits share a snapshot. */
import type * as pg from 'pg';
import { computeDigest } from '../../base/digest.ts';
import { MillraceError } from '../../base/errors/errors.ts';
import type { Source, SplitSet } from '../../plan/node.ts';
import { quoteIdentifier, type Server } from './connection.ts';
import { toQueryParameter } from './format-values.ts';
import { RowReader } from './row-reader.ts';
import type { ReadPostgresOptions } from './source-options.ts';

interface SplitDetails {
  /** The lower bound of each split after the first, as text. */
  bounds: string[];
  snapshot?: string;
}

const SAMPLE_ROWS = 20_000;
/** The protocol's parameter count is 16 bits wide, and a split query adds two parameters. */
const MAX_VALUES = 65_533;

export function createPostgresSource<T>(server: Server, options: ReadPostgresOptions): Source<T, SplitDetails> {
  const { splitBy } = options;
  const query = options.query.trimEnd().replace(/;$/, '');
  const values = (options.values ?? []).map(toQueryParameter);
  if (values.length > MAX_VALUES) {
    throw new MillraceError(
      'BAD_JOB',
      `readPostgres received ${values.length} values, expected at most ${MAX_VALUES}.`,
      {
        hint: 'Pass a list as one array, and compare with = ANY($1).',
      },
    );
  }
  // The newline terminates any SQL comment on the query's last line.
  const subquery = `(${query}\n) AS query`;
  const column = `query.${quoteIdentifier(splitBy ?? '')}`;
  /** Connections kept open by snapshot ID: a snapshot is valid only until the exporting transaction ends. */
  const snapshotClients = new Map<string | undefined, pg.Client>();

  const runQuery = (client: pg.Client, text: string) =>
    client.query({ text, values, queryMode: 'extended' } as pg.QueryConfig);

  async function checkColumns(client: pg.Client): Promise<void> {
    const names = (await runQuery(client, `SELECT * FROM ${subquery} LIMIT 0`)).fields.map(({ name }) => name);
    const duplicateName = names.find((name, i) => names.indexOf(name) !== i);
    if (duplicateName !== undefined)
      throw server.createError(
        'read',
        `the query has two columns named ${duplicateName}`,
        'Rename one of the columns with AS.',
      );
    if (splitBy !== undefined && !names.includes(splitBy))
      throw server.createError(
        'split the query',
        `the query has no column ${splitBy} for splitBy`,
        `The query's columns are: ${names.join(', ')}.`,
      );
  }

  /** Returns quantiles of a sample, so that splits have similar sizes despite gaps and skew. */
  async function findSplitBounds(client: pg.Client, splitCount: number, estimatedRows: number): Promise<string[]> {
    const { rows } = await runQuery(
      client,
      `SELECT DISTINCT ON (tile) value::text AS bound FROM (
         SELECT ${column} AS value, ntile(${splitCount}) OVER (ORDER BY ${column}) AS tile FROM ${subquery}
         WHERE ${column} IS NOT NULL AND random() < ${SAMPLE_ROWS / Math.max(1, estimatedRows)}
       ) AS sample ORDER BY tile, value`,
    );
    return [...new Set(rows.map(({ bound }) => bound))].slice(1);
  }

  async function planSplits(client: pg.Client, parallelism: number): Promise<SplitSet<SplitDetails>> {
    await client.query('BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY');
    await checkColumns(client);
    const [{ Plan }] = (await runQuery(client, `EXPLAIN (FORMAT JSON) SELECT * FROM ${subquery}`)).rows[0][
      'QUERY PLAN'
    ];
    const isSplit = splitBy !== undefined && parallelism > 1;
    const bounds = isSplit ? await findSplitBounds(client, parallelism, Plan['Plan Rows']) : [];
    const snapshotResult = bounds.length > 0 ? await client.query('SELECT pg_export_snapshot() AS id') : undefined;
    const details = { bounds, snapshot: snapshotResult?.rows[0].id };
    return { splits: bounds.length + 1, bytes: Plan['Plan Rows'] * Math.max(1, Plan['Plan Width']), details };
  }

  /** Nulls sort last, so they belong to the last split. */
  function buildSplitQuery(bounds: string[], split: number): { text: string; values: unknown[] } {
    if (splitBy === undefined) return { text: query, values };
    const parameters = [...values];
    const lowerCondition = split > 0 ? `${column} >= $${parameters.push(bounds[split - 1])}` : 'true';
    const rangeCondition =
      split < bounds.length
        ? `${lowerCondition} AND ${column} < $${parameters.push(bounds[split])}`
        : `${lowerCondition} OR ${column} IS NULL`;
    return { text: `SELECT * FROM ${subquery} WHERE ${rangeCondition} ORDER BY ${column}`, values: parameters };
  }

  return {
    isReplayable: true,
    async listSplits({ parallelism }) {
      const client = await server.connect();
      let splitSet: SplitSet<SplitDetails> | undefined;
      try {
        splitSet = await server.translateErrors('run the query', () => planSplits(client, parallelism));
        return splitSet;
      } finally {
        if (splitSet?.details.snapshot) snapshotClients.set(splitSet.details.snapshot, client);
        else await client.end();
      }
    },
    getFingerprint: () => [`the query of ${server.address} with digest ${computeDigest([query, values]).join('')}`],
    open: ({ bounds, snapshot }, split, { settings }) =>
      new RowReader(server, {
        ...buildSplitQuery(bounds, split),
        snapshot,
        maxRowBytes: settings['record.max-size'],
      }),
    async close({ snapshot }) {
      await snapshotClients.get(snapshot)?.end();
      snapshotClients.delete(snapshot);
    },
  };
}
