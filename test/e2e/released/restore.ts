/**
 * Restores a fixture into a temporary directory. The zip holds the files exactly as the release wrote them. Only
 * values that depend on the path or the date are adjusted in the copy:
 * - the project's absolute path is replaced in each run's `recovery` and in its checkpoint files;
 * - every file, and every stored `modifiedMs`, gets one fixed modification time;
 * - the checksums of those checkpoint files, and a spool's digest, are recomputed;
 * - idempotency keys, which expire after a day, get the current timestamp.
 * The property names in this file are those of the stored formats. It shares no code with the engine.
 */
import { mkdirSync, readFileSync, utimesSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { DatabaseSync } from 'node:sqlite';
import { deserialize, serialize } from 'node:v8';
import { crc32 } from 'node:zlib';
import { unzipSync } from 'fflate';
import { expect } from 'vitest';
import { createProject } from '../../support/cli.ts';
import { parseNdjson, readText, resolveRepoPath } from '../../support/files.ts';

const RELEASE_COMMIT = '1cb8663';
/** scripts/released-fixtures/project.mjs has the same two values. */
const ORIGINAL_DIRECTORY = '/tmp/millrace-released/project';
const MODIFIED_AT = new Date('2020-01-01T00:00:00Z');
/** The codec, and the defaults of the three buffer sizes, which a spool's digest covers. */
const SPOOL_FRAMING = ['ZSTD', 32 * 2 ** 20, 200 * 2 ** 20, 32 * 2 ** 20];

type Replacements = Record<string, string>;

/** The release's content digest, for plain objects, arrays and primitives. */
function computeDigest(root: unknown): string {
  let [low, high] = [1, 2];
  function mixWord(word: number): void {
    low = Math.imul(low ^ word, 0x9e3779b1);
    low ^= low >>> 15;
    high = Math.imul(high + word + low, 0x85ebca6b);
    high ^= high >>> 13;
  }
  function mixValue(value: unknown): void {
    mixWord((typeof value).charCodeAt(0) + 256 * (typeof value).charCodeAt(1));
    if (typeof value === 'number') new Int32Array(Float64Array.of(value).buffer).forEach(mixWord);
    else if (typeof value === 'object' && value !== null) {
      for (const item of Array.isArray(value) ? value : Object.entries(value)) mixValue(item);
      mixWord(-1);
    } else {
      const text = String(value);
      mixWord(text.length);
      for (let index = 0; index < text.length; index++) mixWord(text.charCodeAt(index));
    }
  }
  mixValue(root);
  mixWord(0);
  return `${low},${high}`;
}

function relocateValue<T>(value: T, replacements: Replacements): T {
  if (typeof value === 'string')
    return Object.entries(replacements).reduce(
      (text, [from, to]) => text.replaceAll(from, () => to),
      value as string,
    ) as T;
  if (Array.isArray(value)) return value.map((item) => relocateValue(item, replacements)) as T;
  if (value?.constructor !== Object) return value;
  const copy = Object.fromEntries(relocateValue(Object.entries(value), replacements));
  if ('modifiedMs' in copy) copy.modifiedMs = MODIFIED_AT.getTime();
  if ('path' in copy && 'checksum' in copy) {
    const originalBytes = readFileSync(copy.path);
    expect(crc32(originalBytes)).toBe(copy.checksum);
    const bytes = serialize(relocateValue(deserialize(originalBytes), replacements));
    writeFileSync(copy.path, bytes);
    copy.checksum = crc32(bytes);
  }
  return copy as T;
}

function relocateDatabase(directory: string, replacements: Replacements): void {
  const database = new DatabaseSync(join(directory, '.millrace/state.db'));
  for (const row of database.prepare('SELECT id, recovery FROM runs WHERE recovery IS NOT NULL').all()) {
    const recovery = relocateValue(deserialize(row.recovery as Uint8Array), replacements);
    if (recovery.spool) {
      const plan = deserialize(readFileSync(join(directory, 'spool-plan.v8')));
      const inputs = [`${ORIGINAL_DIRECTORY}/spool/run-${row.id}`, ...plan, SPOOL_FRAMING];
      expect(computeDigest(inputs)).toBe(recovery.spool.digest);
      recovery.spool.digest = computeDigest(relocateValue(inputs, replacements));
    }
    database.prepare('UPDATE runs SET recovery = ? WHERE id = ?').run(serialize(recovery), row.id);
  }
  database.prepare('UPDATE stream_keys SET taken_at = ?').run(Date.now());
  database.close();
}

const readFixture = (name: string) =>
  unzipSync(readFileSync(resolveRepoPath(`test/e2e/released/${RELEASE_COMMIT}/${name}.zip`)));

export const readFixtureJson = (name: string, path: string) =>
  JSON.parse(Buffer.from(readFixture(name)[path]).toString());

/** `replacements` maps additional stored text, such as the address of a service, to its new value. */
export function restoreFixture(name: string, replacements: Replacements = {}) {
  // The fixture's job behaves differently once the file `resumed` exists.
  const restored = createProject({ resumed: '' });
  const directory = restored.directory;
  for (const [entryName, bytes] of Object.entries(readFixture(name))) {
    const path = join(directory, entryName);
    mkdirSync(entryName.endsWith('/') ? path : dirname(path), { recursive: true });
    if (entryName.endsWith('/')) continue;
    writeFileSync(path, bytes);
    utimesSync(path, MODIFIED_AT, MODIFIED_AT);
  }
  relocateDatabase(directory, { [ORIGINAL_DIRECTORY]: directory, ...replacements });

  // biome-ignore lint/suspicious/noExplicitAny: the tests check the shapes.
  const readRecords = <T = any>(path: string): T[] => parseNdjson(readText(directory, path));

  /** Resumes the run, and asserts that it succeeds. */
  async function resumeRun(args: string[] = [], env: Record<string, string> = {}) {
    const outcome = await restored.runCli(['run', 'job.mjs', '--resume', '--summary', 'summary.json', ...args], {
      env,
    });
    expect(outcome.code, outcome.stderr).toBe(0);
    return { ...outcome, summary: JSON.parse(readText(directory, 'summary.json')) };
  }

  return { project: restored, directory, readRecords, resumeRun };
}
