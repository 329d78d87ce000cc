/** Appends rejects to one file, and counts them. */
import { appendFileSync, createReadStream, existsSync, mkdirSync, renameSync, statSync, writeFileSync } from 'node:fs';
import { dirname } from 'node:path';
import { MillraceError } from '../../base/errors/errors.ts';
import { runFileOperation } from '../../base/errors/file-error.ts';
import { KB } from '../../base/settings/units.ts';
import type { RejectedLine } from '../../plan/limits.ts';

/** The origin of a reject line. `task` is set only for a single-task failover region. */
export interface RejectOrigin {
  stage: number;
  task?: number;
  table?: true;
}

/** `start` and `end` are both inclusive. */
type ByteRange = { start: number; end: number };

const COPY_BUFFER_LENGTH = 256 * KB;

function readLines(path: string, range?: ByteRange): AsyncIterable<string> | string[] {
  if (!existsSync(path)) return [];
  return process.getBuiltinModule('node:readline').createInterface({ input: createReadStream(path, range) });
}

/** Hashes `line`, ignoring its `table` and `task` tags. */
export const hashRejectLine = (line: string): string =>
  process.getBuiltinModule('node:crypto').hash('sha256', line.slice(line.indexOf('"stage":')), 'base64');

/** The state that all writers of one run share. */
interface RejectWriterOwner {
  readonly path: string;
  readonly tableStages: number[];
  isOverLimit: boolean;
  isStageSkipped(stage: number): boolean;
  getLineCount(stage: number): number;
}

export class RejectWriter {
  /** The number of input lines that the source reader rejected, by stage. */
  readonly lineCounts = new Map<number, number>();
  rejectCount = 0;
  /** The number of lines tagged with `table` that `copyLines` has copied. */
  tableRejectCount = 0;

  constructor(
    private readonly owner: RejectWriterOwner,
    private readonly getPath: () => string,
    private readonly task?: number,
  ) {}

  /** Ignores `line` for a skipped stage, which may run until it is stopped but whose rejects are already stored. */
  addReject(line: string): void {
    const { stage } = JSON.parse(line);
    if (!this.owner.isStageSkipped(stage)) this.appendLines(this.tagLine(stage, line), 1);
  }

  /** Appends `lines` up to and including the first that exceeds `maxRejects`, and then throws `BAD_INPUT`. */
  addLines(stage: number, lines: RejectedLine[], maxRejects: number): void {
    const previousCount = this.owner.getLineCount(stage);
    if (this.owner.isStageSkipped(stage) || previousCount > maxRejects) return;
    const acceptedLines = lines.slice(0, maxRejects - previousCount + 1);
    this.incrementLineCount(stage, acceptedLines.length);
    this.appendLines(
      acceptedLines.map((line) => this.tagLine(stage, `${JSON.stringify({ stage, ...line })}\n`)).join(''),
      acceptedLines.length,
    );
    if (previousCount + acceptedLines.length <= maxRejects) return;
    const { file, line, cause } = acceptedLines[acceptedLines.length - 1];
    this.owner.isOverLimit = true;
    throw new MillraceError(
      'BAD_INPUT',
      `${file}:${line}: ${cause}. The number of invalid records exceeds maxRejects, ${maxRejects}.`,
      {
        hint: `The rejected records are in ${this.owner.path}. Fix them, or raise maxRejects.`,
      },
    );
  }

  /** Appends the lines of `sourcePath` that match `predicate`. */
  async copyLines(
    sourcePath: string,
    predicate: (origin: RejectOrigin, line: string) => boolean = () => true,
    range?: ByteRange,
  ): Promise<void> {
    let text = '';
    for await (const line of readLines(sourcePath, range)) {
      // The last line may be truncated if the process was killed.
      const origin: (RejectOrigin & { file?: string }) | undefined = tryParseOrigin(line);
      if (!origin || !predicate(origin, line)) continue;
      if (origin.file !== undefined) this.incrementLineCount(origin.stage, 1);
      if (origin.table) this.tableRejectCount++;
      this.rejectCount++;
      text += `${line}\n`;
      if (text.length < COPY_BUFFER_LENGTH) continue;
      this.appendLines(text, 0);
      text = '';
    }
    if (text) this.appendLines(text, 0);
  }

  /** Removes lines by `hashRejectLine` key, decrementing the key's count in `countsToRemove` for each. */
  async removeLines(countsToRemove: Map<string, number>): Promise<void> {
    if (this.rejectCount === 0) return;
    const { path } = this;
    const filteredWriter = new RejectWriter(this.owner, () => `${path}.new`);
    runFileOperation(`write ${filteredWriter.path}`, () => writeFileSync(filteredWriter.path, ''));
    let removedCount = 0;
    const shouldRetainLine = (_: RejectOrigin, line: string) => {
      const key = hashRejectLine(line);
      const remainingCount = countsToRemove.get(key);
      if (!remainingCount) return true;
      countsToRemove.set(key, remainingCount - 1);
      removedCount++;
      return false;
    };
    // Lines may be appended concurrently, so there must be no `await` between the last size check and the rename.
    for (let start = 0, size = statSync(path).size; start < size; start = size, size = statSync(path).size)
      await filteredWriter.copyLines(path, shouldRetainLine, { start, end: size - 1 });
    runFileOperation(`write ${path}`, () => renameSync(filteredWriter.path, path));
    this.rejectCount -= removedCount;
  }

  get path(): string {
    return this.getPath();
  }

  private incrementLineCount(stage: number, lineCount: number): void {
    this.lineCounts.set(stage, (this.lineCounts.get(stage) ?? 0) + lineCount);
  }

  private tagLine(stage: number, line: string): string {
    if (this.owner.tableStages.includes(stage)) return `{"table":true,${line.slice(1)}`;
    return this.task === undefined ? line : `{"task":${this.task},${line.slice(1)}`;
  }

  private appendLines(lines: string, lineCount: number): void {
    const { path } = this;
    runFileOperation(`write ${path}`, () => {
      mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
      appendFileSync(path, lines);
    });
    this.rejectCount += lineCount;
  }
}

function tryParseOrigin(line: string): RejectOrigin | undefined {
  try {
    return JSON.parse(line);
  } catch {
    return undefined;
  }
}
