/** Follows growing files round-robin, reading each file up to the last complete line at the start of its scan. */

import { existsSync, type FSWatcher, watch } from 'node:fs';
import { dirname } from 'node:path';
import { createDeferred } from '../../base/async/deferred.ts';
import { MillraceError } from '../../base/errors/errors.ts';
import { redactPasswords } from '../../base/errors/redact.ts';
import { findLocalFiles, GLOB } from '../../files/find-files.ts';
import type { OpenContext, Reader, Source } from '../../plan/node.ts';
import type { Lag } from '../../plan/stats.ts';
import { readFileBytes } from '../text/byte-window.ts';
import { InvalidLineHandler } from '../text/invalid-line-handler.ts';
import type { TextFormat } from '../text/text-format.ts';
import { openFileTexts } from '../text/text-input.ts';
import { TextScan } from '../text/text-scan.ts';
import type { TextSpec } from '../text/text-source.ts';
import { FileSet, type FollowPosition, isFinished } from './file-set.ts';
import { FileReplacedError, type FollowedFile } from './followed-file.ts';
import { createCannotFollowError } from './list-files.ts';

type FollowSpec<T> = Omit<TextSpec<T>, 'inputs'> & { inputs: string[] };

/** Polling detects the changes that `fs.watch` misses: network file systems, new directories and symlink targets. */
const POLL_INTERVAL_MS = 250;
/** Minimum delay between scans as a multiple of the scan duration. Limits scanning to 10% of the elapsed time. */
const SCAN_DELAY_FACTOR = 9;
const INVALID_LINE_HINT =
  "Do not edit the line: a followed file may only be appended to. Set the reader option onError: 'reject', and resume the run.";

async function findTextStart(file: FollowedFile): Promise<number> {
  for await (const text of openFileTexts(file.createView(file.position.size))) if (text.file) return text.start;
  throw createCannotFollowError(file.position.path);
}

class FollowReader<T> implements Reader<T> {
  private readonly fileSet: FileSet;
  private readonly invalidLines: InvalidLineHandler;
  private readonly watchers = new Map<string, FSWatcher | undefined>();
  private fileQueue: FollowedFile[] = [];
  private current: { file: FollowedFile; scan: TextScan<T> } | undefined;
  private nextScan = createDeferred();
  private hasNewScan = false;
  private scanTimer: NodeJS.Timeout | undefined;
  private isScanExpedited = false;
  private earliestScanMs = 0;
  private lastPosition: FollowPosition | undefined;
  private failure: unknown;
  private isClosed = false;
  private readonly format: TextFormat<T>;

  constructor(
    private readonly spec: FollowSpec<T>,
    private readonly context: OpenContext,
  ) {
    this.format = spec.createFormat(context.getRequiredFields());
    this.fileSet = new FileSet(spec.inputs, context.position as FollowPosition | undefined);
    this.invalidLines = new InvalidLineHandler(spec, context.run, INVALID_LINE_HINT);
    this.scanFiles();
  }

  read(): T[] | 'end' | Promise<T[]> {
    if (this.isClosed) return 'end';
    if (this.failure || this.invalidLines.failure) throw this.failure ?? this.invalidLines.failure;
    const dataLoss = this.fileSet.dataLosses.shift();
    if (dataLoss)
      return this.awaitRecords(
        this.invalidLines.handleDataLoss(
          dataLoss.path,
          dataLoss.cause,
          'Restore the uncompressed file to its directory, and resume.',
        ),
      );
    const { current } = this;
    if (!current || current.scan.isDone || current.file.isClosed) return this.awaitRecords(this.advanceToNextFile());
    const { file, scan } = current;
    const records: T[] = [];
    const outcome = scan.scanNextChunk(records);
    if (outcome === 'needs-input') return this.awaitRecords(scan.fillWindow());
    const advanceOffset = () => {
      file.updatePosition({ offset: scan.offset });
      return records;
    };
    if (outcome === 'scanned') return advanceOffset();
    return this.awaitRecords(
      outcome.then(async (lines) => {
        advanceOffset();
        await this.invalidLines.handleInvalidLines(lines);
        return records;
      }),
    );
  }

  getPosition(): FollowPosition {
    // The position does not advance past an unreported data loss, so that the loss is detected again after a crash.
    if (this.fileSet.dataLosses.length === 0 && !this.failure) this.lastPosition = this.fileSet.getPosition();
    return this.lastPosition ?? (this.context.position as FollowPosition);
  }

  getLag(): Lag {
    return { bytes: this.fileSet.files.reduce((sum, { position }) => sum + position.size - position.offset, 0) };
  }

  close(): void {
    this.isClosed = true;
    clearTimeout(this.scanTimer);
    for (const watcher of this.watchers.values()) watcher?.close();
    this.fileSet.close();
    this.nextScan.resolve();
  }

  private async awaitRecords(operation: Promise<unknown>): Promise<T[]> {
    try {
      return ((await operation) as T[] | undefined) ?? [];
    } catch (error) {
      if (!(error instanceof FileReplacedError)) throw error;
      this.current = undefined;
      this.fileQueue = [];
      if (!this.isClosed) this.scanFiles();
      return [];
    }
  }

  /** Waits until a file has lines to scan, or until the file set changes and the position needs updating. */
  private async advanceToNextFile(): Promise<void> {
    this.current = undefined;
    while (!this.isClosed && !this.failure) {
      for (let file = this.fileQueue.pop(); file; file = this.fileQueue.pop()) {
        const scan = !file.isClosed && (await this.openTextScan(file));
        if (!scan) continue;
        this.current = { file, scan };
        return;
      }
      if (!this.hasNewScan) await this.nextScan.promise;
      this.hasNewScan = false;
      this.fileQueue = this.fileSet.files.filter(({ position }) => position.offset < position.size).reverse();
      if (!this.fileSet.hasChanged) continue;
      this.fileSet.hasChanged = false;
      return;
    }
  }

  private async openTextScan(file: FollowedFile): Promise<TextScan<T> | undefined> {
    const maxRecordBytes = this.context.settings['record.max-size'];
    const { path, offset, size } = file.position;
    const end = isFinished(file) ? size : file.findLastLineEnd(maxRecordBytes);
    if (end <= offset) return undefined;
    file.textStart ??= await findTextStart(file);
    const view = file.createView(end);
    const text = { name: path, source: readFileBytes(view), start: file.textStart, file: view };
    const { onError } = this.spec;
    return TextScan.open(text, offset, end, {
      format: this.format,
      maxRecordBytes,
      rejectsInvalidRecords: onError === 'reject',
      lineFinder: file.lineFinder,
    });
  }

  /** Runs on a timer even when `read` is not being called, so that a slow job does not miss a rotation. */
  private scanFiles(): void {
    const startMs = performance.now();
    try {
      this.fileSet.scanFiles();
      this.watchDirectories();
    } catch (error) {
      this.failure ??= error;
    }
    const minDelayMs = (performance.now() - startMs) * SCAN_DELAY_FACTOR;
    this.earliestScanMs = performance.now() + minDelayMs;
    this.isScanExpedited = false;
    this.scheduleScan(Math.max(POLL_INTERVAL_MS, minDelayMs));
    this.hasNewScan = true;
    this.nextScan.resolve();
    this.nextScan = createDeferred();
  }

  private scheduleScan(delayMs: number): void {
    clearTimeout(this.scanTimer);
    if (!this.failure && !this.isClosed) this.scanTimer = setTimeout(() => this.scanFiles(), delayMs);
  }

  private watchDirectories(): void {
    const directories = new Set(this.fileSet.files.map(({ position }) => dirname(position.path)));
    for (const [directory, watcher] of this.watchers) {
      if (directories.has(directory)) continue;
      watcher?.close();
      this.watchers.delete(directory);
    }
    for (const directory of directories)
      this.watchers.getOrInsertComputed(directory, () => this.createWatcher(directory));
  }

  private createWatcher(directory: string): FSWatcher | undefined {
    const onChange = () => {
      if (!this.isScanExpedited) this.scheduleScan(Math.max(0, this.earliestScanMs - performance.now()));
      this.isScanExpedited = true;
    };
    try {
      return watch(directory, onChange).on('error', onChange);
    } catch {
      // The watch limit is reached, or the file system does not support watching. Polling detects the same changes.
      return undefined;
    }
  }
}

/** Throws if a literal path is missing, which is probably a mistake. An empty directory or glob is allowed. */
function checkInputExists(pattern: string): void {
  if (existsSync(pattern) || findLocalFiles(pattern, true).length > 0) return;
  if (!GLOB.test(pattern)) {
    throw new MillraceError('BAD_INPUT', `Cannot follow ${pattern}: the path does not exist.`, {
      hint: 'Check the path. To wait for the file, follow its directory or a glob.',
    });
  }
  console.error(`No file matches ${redactPasswords(pattern)} yet.`);
}

export function createFollowSource<T>(spec: FollowSpec<T>): Source<T, undefined> {
  return {
    isReplayable: true,
    isUnbounded: true,
    listSplits: () => ({ splits: 1, details: undefined }),
    getPaths: () => spec.inputs.flatMap((pattern) => findLocalFiles(pattern, true)).map(({ path }) => dirname(path)),
    open(_details, _split, context) {
      if (!context.position) spec.inputs.forEach(checkInputExists);
      return new FollowReader(spec, context);
    },
  };
}
