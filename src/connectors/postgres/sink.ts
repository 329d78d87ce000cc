/**
 * PostgreSQL sink. Tasks copy into a staging table. `prepare` moves the rows in a transaction that it leaves open, so
 * errors surface before `commit`, which commits it. If the transaction is lost, `commit` moves the rows again.
 */
import type * as pg from 'pg';
import { formatDuration } from '../../base/settings/units.ts';
import type { OperatorNode, PlanNode, Sink } from '../../plan/node.ts';
import { AsyncWriterOperator } from '../async-writer.ts';
import type { Server } from './connection.ts';
import { CopyWriter } from './copy-writer.ts';
import {
  createStagingTable,
  dropAbandonedTables,
  dropStagingTable,
  markPrepared,
  moveRows,
  PREPARED_RETENTION_MS,
  releaseStagingLock,
  type StagedCounts,
  type StagingTable,
} from './staging.ts';

type PostgresWriteHandle = StagingTable & { run: string };
type PostgresCommittable = StagedCounts & { at: Date };

/** A run's sinks on one database share a transaction, so that a foreign key sees the rows of an earlier sink. */
interface Session {
  runKey: string;
  server: Server;
  client: pg.Client;
  /** The staging tables whose rows the open transaction has moved. */
  movedTables: string[];
  /** The staging tables locked by this session. A stream opens its next write handle before the previous commit. */
  lockedTables: Set<string>;
}

const sessions = new Set<Session>();

const findSession = (server: Server, runKey: string) =>
  [...sessions].find((session) => session.runKey === runKey && session.server.hasSameUrl(server));

async function getOrOpenSession(server: Server, runKey: string): Promise<Session> {
  const session = findSession(server, runKey) ?? {
    runKey,
    server,
    client: await server.connect(),
    movedTables: [],
    lockedTables: new Set(),
  };
  if (!sessions.has(session)) session.client.once('end', () => sessions.delete(session));
  sessions.add(session);
  return session;
}

async function endSession(session: Session | undefined): Promise<void> {
  if (session && sessions.delete(session)) await session.client.end();
}

/** Commits the open transaction. Returns true if the commit included the rows of `writeHandle`. */
async function commitSession(session: Session, writeHandle: PostgresWriteHandle): Promise<boolean> {
  const movedTables = session.movedTables.splice(0);
  const isCommitted = movedTables.length > 0 && (await session.client.query('COMMIT')).command === 'COMMIT';
  session.lockedTables.delete(writeHandle.name);
  await (session.lockedTables.size > 0 ? releaseStagingLock(session.client, writeHandle) : endSession(session));
  return isCommitted && movedTables.includes(writeHandle.name);
}

function createPostgresSink(
  server: Server,
  table: string,
  keys: string[],
): Sink<PostgresWriteHandle, StagedCounts, PostgresCommittable> {
  const action = `write to ${table}`;
  return {
    target: `${server.address} table ${JSON.stringify(table)}`,
    needsOrder: keys.length > 0,
    async open({ path }, commitSequence) {
      const runKey = commitSequence?.runId ?? path;
      if (!findSession(server, runKey)) await server.runInSession(action, dropAbandonedTables);
      const session = await getOrOpenSession(server, runKey);
      try {
        // After a checkpoint completes, the staging table has the only copy of a stream's rows, so it must be durable.
        const staging = await createStagingTable(server, session.client, {
          table,
          keys,
          isDurable: commitSequence !== undefined,
        });
        session.lockedTables.add(staging.name);
        return { ...staging, run: runKey };
      } catch (error) {
        await endSession(session);
        throw server.createError(action, error);
      }
    },
    async prepare(writeHandle, commitMessages) {
      const rowCount = commitMessages.reduce((sum, commitMessage) => sum + commitMessage.rows, 0);
      const valueCounts = writeHandle.columns.map((_, index) =>
        commitMessages.reduce((sum, commitMessage) => sum + commitMessage.given[index], 0),
      );
      // The upsert updates the same columns in every row, so it would overwrite a column that a record omits.
      const partialColumnIndex = keys.length > 0 ? valueCounts.findIndex((count) => count > 0 && count < rowCount) : -1;
      if (partialColumnIndex >= 0) {
        throw server.createError(
          action,
          `only ${valueCounts[partialColumnIndex]} of ${rowCount} records have the field ${writeHandle.columns[partialColumnIndex].name}`,
          'With upsertOn, all records need the same fields. Set the field to null to clear the column, or use separate sinks.',
        );
      }
      const committable = { rows: rowCount, given: valueCounts, at: new Date() };
      await server.runInSession(action, (client) => markPrepared(client, writeHandle, committable.at));
      const session = await getOrOpenSession(server, writeHandle.run);
      await server.translateErrors(action, async () => {
        if (session.movedTables.length === 0) await session.client.query('BEGIN');
        await moveRows(session.client, writeHandle, committable);
        session.movedTables.push(writeHandle.name);
      });
      return committable;
    },
    async commit(writeHandle, committable) {
      const session = findSession(server, writeHandle.run);
      // If the outcome of COMMIT is unknown, the existence of the staging table determines it below.
      if (session && (await commitSession(session, writeHandle).catch(() => endSession(session)))) return;
      await server.runInSession(`commit to ${table}`, async (client) => {
        try {
          await client.query(`BEGIN; LOCK TABLE ${writeHandle.name}`);
        } catch (error) {
          if ((error as pg.DatabaseError).code !== '42P01') throw error;
          if (Date.now() - committable.at.getTime() < PREPARED_RETENTION_MS) return;
          throw server.createError(
            `commit to ${table}`,
            `the staging table ${writeHandle.name}, prepared at ${committable.at.toISOString()}, has expired (retention ${formatDuration(PREPARED_RETENTION_MS)})`,
            'Check whether the target table contains the rows.',
          );
        }
        await moveRows(client, writeHandle, committable);
        await client.query('COMMIT');
      });
    },
    async abort(writeHandle) {
      await endSession(findSession(server, writeHandle.run));
      await server.runInSession(`drop ${writeHandle.name}`, (client) => dropStagingTable(client, writeHandle));
    },
  };
}

export function createPostgresSinkNode(input: PlanNode, server: Server, table: string, keys: string[]): OperatorNode {
  return {
    kind: 'operator',
    name: `writePostgres(${server.address}, ${table})`,
    input,
    order: 'unspecified',
    sink: createPostgresSink(server, table, keys),
    createOperator: (context) =>
      new AsyncWriterOperator(new CopyWriter(server, context.run.writeHandle as PostgresWriteHandle), context),
  };
}
