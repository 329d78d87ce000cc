/** The leader lease: one row whose expiry uses only the database's clock. Each new leader increments the epoch. */
import { existsSync, readlinkSync } from 'node:fs';
import { hostname } from 'node:os';
import { isProcessAlive } from '../files/temp-directory.ts';
import { checkFormat, type Database } from './database.ts';

const PID_NAMESPACE_PATH = '/proc/self/ns/pid';

export class Lease {
  private readonly holder = process.getBuiltinModule('node:crypto').randomUUID();
  /** Includes the PID namespace, because containers can share a host name without sharing process ids. */
  private readonly machine = `${hostname()} ${existsSync(PID_NAMESPACE_PATH) ? readlinkSync(PID_NAMESPACE_PATH) : ''}`;

  constructor(
    private readonly db: Database,
    private readonly durationMs: number,
  ) {}

  /** Returns the new epoch, or `undefined` if another server holds the lease. */
  acquire(): Promise<number | undefined> {
    const { holder, machine } = this;
    const { nowMs, terminateStaleTransactions } = this.db.engine;
    return this.db.read(async (sql) => {
      const leaderRow = await sql.selectFrom('leader').selectAll().select(nowMs.as('now')).executeTakeFirstOrThrow();
      if (leaderRow.expires_at >= leaderRow.now) {
        const isStale =
          leaderRow.holder === holder || (leaderRow.machine === machine && !isProcessAlive(leaderRow.pid));
        if (!isStale) return undefined;
        await this.release(leaderRow.epoch);
      }
      // A migration that commits after this check changes the epoch, so the claim fails.
      await checkFormat(sql);
      await terminateStaleTransactions(leaderRow.epoch);
      const epoch = leaderRow.epoch + 1;
      const { numUpdatedRows } = await sql
        .updateTable('leader')
        .set((builder) => ({
          epoch,
          holder,
          machine,
          pid: process.pid,
          expires_at: builder(nowMs, '+', this.durationMs),
        }))
        .where('epoch', '=', leaderRow.epoch)
        .where('expires_at', '<', nowMs)
        .executeTakeFirstOrThrow();
      return numUpdatedRows > 0 ? epoch : undefined;
    });
  }

  /** Returns whether the lease of `epoch` was renewed. Uses one statement, so a suspended process holds no lock. */
  async renew(epoch: number): Promise<boolean> {
    const { numUpdatedRows } = await this.db.read((sql) =>
      sql
        .updateTable('leader')
        .set((builder) => ({ expires_at: builder(this.db.engine.nowMs, '+', this.durationMs) }))
        .where('epoch', '=', epoch)
        .where('expires_at', '>', 0)
        .executeTakeFirstOrThrow(),
    );
    return numUpdatedRows > 0;
  }

  async release(epoch: number): Promise<void> {
    await this.db.read((sql) => sql.updateTable('leader').set({ expires_at: 0 }).where('epoch', '=', epoch).execute());
  }
}
