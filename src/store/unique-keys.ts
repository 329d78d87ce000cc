/** The `unique` keys claimed by one operator's subtasks. They are updated within the journal's transactions. */
import type { Sql } from './schema.ts';

interface KeyedInput {
  unique?: string;
}

/** Well under the limit that SQL databases put on a statement's parameters. */
const KEYS_PER_STATEMENT = 2000;

/** Hashes keys that are unsafe to store: PostgreSQL cannot index long text or store NUL or lone surrogates. */
function toStoredKey(key: string): string {
  if (key.length <= 200 && !/^#|[\p{Cc}\p{Cs}]/u.test(key)) return key;
  return `#${process.getBuiltinModule('node:crypto').createHash('sha256').update(key, 'utf16le').digest('base64')}`;
}

export class UniqueKeys {
  constructor(
    private readonly runId: string,
    private readonly node: number,
  ) {}

  async releaseKeys(db: Sql, inputs: KeyedInput[]): Promise<void> {
    const keys = inputs.flatMap(({ unique }) => (unique === undefined ? [] : toStoredKey(unique)));
    while (keys.length > 0) {
      await db
        .deleteFrom('unique_keys')
        .where('run_id', '=', this.runId)
        .where('node', '=', this.node)
        .where('key', 'in', keys.splice(0, KEYS_PER_STATEMENT))
        .execute();
    }
  }

  /** Claims the keys of `inputs`. Returns the inputs that have no key or are the first to claim their key. */
  async claimKeys<Input extends KeyedInput>(db: Sql, inputs: Input[]): Promise<Input[]> {
    const inputKeys = inputs.map(({ unique }) => (unique === undefined ? undefined : toStoredKey(unique)));
    const keys = [...new Set(inputKeys.flatMap((key) => key ?? []))];
    if (keys.length === 0) return inputs;
    const insertedKeys = new Set<string>();
    while (keys.length > 0) {
      const values = keys.splice(0, KEYS_PER_STATEMENT).map((key) => ({ run_id: this.runId, node: this.node, key }));
      const insertedRows = await db
        .insertInto('unique_keys')
        .values(values)
        .onConflict((conflict) => conflict.doNothing())
        .returning('key')
        .execute();
      for (const { key } of insertedRows) insertedKeys.add(key);
    }
    return inputs.filter((_, i) => inputKeys[i] === undefined || insertedKeys.delete(inputKeys[i]));
  }
}
