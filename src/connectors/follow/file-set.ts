/** Tracks followed files across log rotation, so that each byte is read once even if its file is renamed or copied. */
import { dirname } from 'node:path';
import { type FilePosition, FollowedFile } from './followed-file.ts';
import { type FileEntry, isReadable, listDirectory, listFollowedFiles, statEntry } from './list-files.ts';

export interface FollowPosition {
  /** The time at which following started. Files rotated before this time are ignored. */
  sinceMs: number;
  files: FilePosition[];
}

export interface DataLoss {
  path: string;
  cause: string;
}

/** For this long, a new file with the same content as a followed file is treated as a rotation copy in progress. */
const COPY_TIMEOUT_MS = 5000;
/** How long an idle rotated file stays open. Its writer may append to it until the writer opens the new file. */
const ROTATED_IDLE_TIMEOUT_MS = 30_000;

export const isFinished = (file: FollowedFile): boolean =>
  file.isRotated && Date.now() - file.lastGrowthMs > ROTATED_IDLE_TIMEOUT_MS;

export class FileSet {
  /** The followed files, in read order. */
  files: FollowedFile[] = [];
  readonly dataLosses: DataLoss[] = [];
  /** Whether a file has been added, removed or renamed since this flag was cleared. */
  hasChanged = false;
  private readonly sinceMs: number;
  /** Files that are open but not yet followed, keyed by file ID. */
  private readonly candidates = new Map<string, FollowedFile>();
  /** Restored file positions that the first `scanFiles` call has yet to match to files. */
  private pendingPositions: FilePosition[];

  constructor(
    private readonly patterns: string[],
    position: FollowPosition = { sinceMs: Date.now() + 1, files: [] },
  ) {
    this.sinceMs = position.sinceMs;
    this.pendingPositions = position.files;
  }

  getPosition(): FollowPosition {
    return { sinceMs: this.sinceMs, files: [...this.pendingPositions, ...this.files.map(({ position }) => position)] };
  }

  scanFiles(): void {
    const origins = this.getPosition().files.map(({ origin }) => origin);
    const entries = new Map(listFollowedFiles(this.patterns, origins, this.sinceMs).map((entry) => [entry.id, entry]));
    this.openCandidates(entries);
    if (this.pendingPositions.length > 0) this.restorePositions();
    // Runs before `refreshMetadata`, so that a copy still continues its original if that file is truncated in between.
    const copies = [...this.candidates.values()].filter((file) => this.mayBeCopy(file));
    for (const file of [...this.files]) if (!file.refreshMetadata()) this.switchToCopy(file);
    for (const file of this.candidates.values())
      if (!copies.includes(file)) this.files.push(this.removeCandidate(file));
    this.files = this.files.filter((file) => this.reconcileFile(file, entries.get(file.id)));
  }

  close(): void {
    for (const file of [...this.files, ...this.candidates.values()]) file.close();
  }

  private openCandidates(entries: Map<string, FileEntry>): void {
    for (const [id, file] of this.candidates)
      if (!entries.has(id) || !file.refreshMetadata()) this.removeCandidate(file).close();
    const followedIds = new Set(this.files.map(({ id }) => id));
    for (const { id, path, origin } of entries.values()) {
      const file = followedIds.has(id) || this.candidates.has(id) ? undefined : FollowedFile.open(path, origin);
      if (file?.id === id) this.candidates.set(id, file);
      else file?.close();
    }
  }

  private mayBeCopy({ position, lastGrowthMs }: FollowedFile): boolean {
    if (position.path !== position.origin)
      return this.files.some((file) => file.position.origin === position.origin && file.matchesPosition(position));
    // An empty file may be a copy or a new log. It stays a candidate unless it replaces a rotated file.
    if (position.size === 0 && this.files.some((file) => file.position.origin === position.path)) return false;
    const isNew = Date.now() - lastGrowthMs < COPY_TIMEOUT_MS;
    return isNew && this.files.some((file) => file.position.path !== position.path && file.matchesPosition(position));
  }

  private removeCandidate(file: FollowedFile): FollowedFile {
    if (this.candidates.get(file.id) === file) this.candidates.delete(file.id);
    this.hasChanged = true;
    return file;
  }

  private reconcileFile(file: FollowedFile, entry: FileEntry | undefined): boolean {
    if (entry && entry.path !== file.position.path) {
      file.updatePosition({ path: entry.path });
      this.hasChanged = true;
    }
    const isRotated = !entry || entry.path !== entry.origin;
    if (isRotated && !file.isRotated) file.lastGrowthMs = Date.now();
    file.isRotated = isRotated;
    if (entry || !isFinished(file) || file.position.offset < file.position.size) return true;
    this.removeCandidate(file).close();
    return false;
  }

  /** Matches files by inode first, so that no original file is mistaken for a copy of another file. */
  private restorePositions(): void {
    const positions = this.pendingPositions;
    const filesByPosition = new Map<FilePosition, FollowedFile | undefined>();
    const recordMatch = (position: FilePosition, file: FollowedFile | undefined) => {
      filesByPosition.set(position, file);
      if (file) this.files.push(file);
    };
    for (const position of positions)
      recordMatch(
        position,
        this.findContinuation(position, (file) => file.matchesPosition(position), position.inode),
      );
    for (const position of positions)
      if (!filesByPosition.get(position)) recordMatch(position, this.findCopy(position));
    this.files = positions.flatMap((position) => filesByPosition.get(position) ?? []);
    this.pendingPositions = [];
    const candidatePaths = new Set(this.candidates.values().map(({ position }) => position.path));
    for (const position of positions) {
      if (filesByPosition.get(position) || this.reportUnreadBytes(position)) continue;
      const cause = `the file has been removed, truncated or compressed since byte ${position.offset} was read, so any lines after that offset are lost`;
      // If a new file has the same path, the missing file was the active log. Otherwise it has probably expired.
      if (position.path === position.origin && candidatePaths.has(position.path))
        this.dataLosses.push({ path: position.path, cause });
      else console.error(`${position.path}: ${cause}.`);
    }
  }

  /** Continues from a copy of `truncatedFile`, if one exists. The next scan adds the truncated file as a new file. */
  private switchToCopy(truncatedFile: FollowedFile): void {
    const copy = this.findCopy(truncatedFile.position);
    if (!copy) this.reportUnreadBytes(truncatedFile.position);
    this.files.splice(this.files.indexOf(truncatedFile), 1, ...(copy ? [copy] : []));
    this.removeCandidate(truncatedFile).close();
  }

  private reportUnreadBytes({ path, offset, size }: FilePosition): boolean {
    const cause = `the file was removed, truncated or compressed with at least ${size - offset} bytes unread, starting at offset ${offset}`;
    if (offset < size) this.dataLosses.push({ path, cause });
    return offset < size;
  }

  private findCopy(position: FilePosition): FollowedFile | undefined {
    if (position.size === 0) return undefined;
    const fullCopy = this.findContinuation(position, (file) => file.matchesPosition(position));
    if (fullCopy) return fullCopy;
    const partialCopy = this.findContinuation(
      position,
      (file) => file.position.path !== position.path && file.isPartialCopy(position),
    );
    const lostBytes = partialCopy ? position.size - Math.max(position.offset, partialCopy.position.size) : 0;
    if (lostBytes > 0)
      console.error(
        `${position.path}: ${lostBytes} bytes were lost during rotation, between the copy and the truncation of the file.`,
      );
    return partialCopy;
  }

  /** Finds a file that satisfies `predicate` in `candidates` or beside `position.path`, and restores its offset. */
  private findContinuation(
    position: FilePosition,
    predicate: (file: FollowedFile) => boolean,
    inode?: string,
  ): FollowedFile | undefined {
    const isEligible = (id: string) =>
      (inode === undefined || id.endsWith(`:${inode}`)) && !this.files.some((file) => file.id === id);
    const resumeFile = (file: FollowedFile) => {
      file.updatePosition({ origin: position.origin, offset: Math.min(position.offset, file.position.size) });
      return this.removeCandidate(file);
    };
    for (const file of this.candidates.values())
      if (isEligible(file.id) && file.refreshMetadata() && predicate(file)) return resumeFile(file);
    for (const { id, path } of listDirectory(dirname(position.path)).flatMap((entryPath) => statEntry(entryPath))) {
      const file =
        isEligible(id) && !this.candidates.has(id) && isReadable(path) && FollowedFile.open(path, position.origin);
      if (!file) continue;
      if (predicate(file)) return resumeFile(file);
      file.close();
    }
    return undefined;
  }
}
