/** Reads a split's inputs in order. Emits the records before an invalid record, then reports its file and line. */
import type { Readable } from 'node:stream';
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import type { OpenFile, StoredFile } from '../../files/file-system.ts';
import { openFile } from '../../files/file-systems.ts';
import type { Reader } from '../../plan/node.ts';
import type { RunServices } from '../../plan/operator.ts';
import type { ByteSource } from './byte-window.ts';
import type { InvalidLine, InvalidLineHandler } from './invalid-line-handler.ts';
import { openFileTexts, openTexts, type TextInput } from './text-input.ts';
import { type ScanOptions, TextScan } from './text-scan.ts';

/** A byte range of a file, an entire file, or an index into the source's `streams`. */
export type FileRange = { file: StoredFile; from?: number; to?: number } | { stream: number };

export interface TextPosition {
  piece: number;
  /** Index of the entry within an archive. */
  text: number;
  /** Byte offset in the decompressed input. */
  offset: number;
}

export interface TextReaderOptions<T> extends ScanOptions<T> {
  streams: (Readable | '-')[];
  encoding: string | undefined;
  invalidLineHandler: InvalidLineHandler;
  run: RunServices;
}

/** Prefetches the next chunk, so that its inter-process transfer overlaps with parsing the current chunk. */
async function* readStandardInput(run: RunServices): AsyncGenerator<Uint8Array> {
  for (let bytes = await run.readInput(true); bytes;) {
    const next = run.readInput(false);
    // Avoid an unhandled rejection if the reader closes without awaiting `next`.
    next.catch(() => {});
    yield bytes;
    bytes = await next;
  }
}

async function* readStreamBytes(chunks: AsyncIterable<unknown>): ByteSource {
  for await (const chunk of chunks) {
    if (typeof chunk !== 'string' && !(chunk instanceof Uint8Array)) {
      throw new MillraceError(
        'BAD_INPUT',
        `The stream emitted ${inspectValue(chunk)}, expected a string or a Uint8Array.`,
        {
          hint: 'Read a stream of records with from().',
        },
      );
    }
    if (chunk.length > 0)
      yield typeof chunk === 'string' ? Buffer.from(chunk) : Buffer.from(chunk.buffer, chunk.byteOffset, chunk.length);
  }
}

export class TextReader<T> implements Reader<T> {
  private currentPosition: TextPosition;
  private texts: AsyncGenerator<TextInput> | undefined;
  private scan: TextScan<T> | undefined;
  private file: OpenFile | undefined;
  private stream: Readable | undefined;
  private isClosed = false;
  private pendingRead: Promise<unknown> | undefined;

  constructor(
    private readonly ranges: FileRange[],
    private readonly options: TextReaderOptions<T>,
    position: TextPosition = { piece: 0, text: 0, offset: 0 },
  ) {
    this.currentPosition = position;
  }

  /** Parses synchronously and awaits only I/O, so that task time is split correctly into `busyMs` and `starvedMs`. */
  read(): T[] | 'end' | Promise<T[]> {
    if (this.options.invalidLineHandler.failure) throw this.options.invalidLineHandler.failure;
    const range = this.ranges[this.currentPosition.piece];
    if (!range) return 'end';
    if (!this.scan || this.scan.isDone) return this.trackRead(this.openNextText(), []);
    const records: T[] = [];
    const result = this.scan.scanNextChunk(records);
    if (result === 'scanned') return records;
    return this.trackRead(
      result === 'needs-input'
        ? this.scan.fillWindow()
        : result.then((invalidLines) => this.handleInvalidLines(invalidLines)),
      records,
    );
  }

  getPosition(): TextPosition {
    return { ...this.currentPosition, offset: this.scan?.offset ?? this.currentPosition.offset };
  }

  close(): void {
    this.isClosed = true;
    this.stream?.destroy();
    const releaseResources = () => this.closeRange();
    // Defer the release, because an in-flight read still uses the file.
    this.pendingRead?.then(releaseResources, releaseResources);
  }

  private trackRead(promise: Promise<void>, records: T[]): Promise<T[]> {
    this.pendingRead = promise;
    return promise.then(
      () => records,
      (error) => {
        // A file that is being rewritten appears corrupt, so report the modification in preference to `error`.
        this.file?.assertUnchanged();
        throw error;
      },
    );
  }

  /** Opens the next text, if there is one. */
  private async openNextText(): Promise<void> {
    if (this.scan) this.currentPosition = { ...this.currentPosition, text: this.currentPosition.text + 1, offset: 0 };
    while (this.currentPosition.piece < this.ranges.length && !this.isClosed) {
      this.scan = await this.openNextScan(this.ranges[this.currentPosition.piece]);
      if (this.scan) return;
      this.file?.assertUnchanged();
      this.closeRange();
      this.currentPosition = { piece: this.currentPosition.piece + 1, text: 0, offset: 0 };
    }
  }

  private async openNextScan(range: FileRange): Promise<TextScan<T> | undefined> {
    if (!this.texts) {
      this.texts =
        'file' in range ? this.openStoredFile(range.file) : this.openStream(this.options.streams[range.stream]);
      for (let skippedCount = 0; skippedCount < this.currentPosition.text; skippedCount++) await this.texts.next();
    }
    const { value: text } = await this.texts.next();
    const { from = 0, to = Infinity } = 'file' in range ? range : {};
    return text && TextScan.open(text, Math.max(from, this.currentPosition.offset), to, this.options);
  }

  private openStoredFile(storedFile: StoredFile): AsyncGenerator<TextInput> {
    const file = openFile(storedFile);
    this.file = file;
    // A decompressor reads ahead, and must not read from a closed descriptor that has been reused for another file.
    const read: OpenFile['read'] = (...range) =>
      this.file === file ? file.read(...range) : Promise.reject(new Error(`${file.path} is closed.`));
    const { path, size } = file;
    return openFileTexts(
      { path, size, read, assertUnchanged: () => file.assertUnchanged(), close() {} },
      this.options.encoding,
    );
  }

  private openStream(stream: Readable | '-'): AsyncGenerator<TextInput> {
    const { run, encoding } = this.options;
    if (stream === '-')
      return openTexts(
        { name: 'standard input', source: readStreamBytes(readStandardInput(run)), isLive: true },
        encoding,
      );
    if (stream.readableEnded) {
      throw new MillraceError('BAD_INPUT', 'The stream has already been read to its end.', {
        hint: 'Create a new stream for each run, or read a file by its path.',
      });
    }
    this.stream = stream;
    const { path } = stream as { path?: unknown };
    const name = typeof path === 'string' ? path : 'stream';
    return openTexts({ name, source: readStreamBytes(stream), isLive: true }, encoding);
  }

  private async handleInvalidLines(invalidLines: InvalidLine[]): Promise<void> {
    if (!this.options.rejectsInvalidRecords) this.file?.assertUnchanged();
    await this.options.invalidLineHandler.handleInvalidLines(invalidLines);
  }

  private closeRange(): void {
    this.texts?.return(undefined).catch(() => {});
    this.file?.close();
    this.texts = this.scan = this.file = this.stream = undefined;
  }
}
