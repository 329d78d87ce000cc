/**
 * A run's private temporary directory, created lazily. It also lists the staging directories that sinks created
 * elsewhere. Its name contains the owner's process id, so that a later run can clean up after a killed process.
 */
import { appendFileSync, existsSync, lstatSync, mkdirSync, readdirSync, readFileSync, rmSync } from 'node:fs';
import { hostname, tmpdir } from 'node:os';
import { basename, dirname, join } from 'node:path';
import { runFileOperation } from '../base/errors/file-error.ts';

const STAGING_LIST_FILE = 'staging';
export const STAGING_PREFIX = '.millrace-staging-';

const getHostPrefix = () => `millrace-run-${hostname().replaceAll(/\W/g, '')}-`;

export const createRandomId = (): string => Math.random().toString(36).slice(2, 12).padEnd(10, '0');

export const getStagingId = (stagingDirectory: string): string =>
  basename(stagingDirectory).slice(STAGING_PREFIX.length);

export class TempDirectory {
  private isCreated = false;

  /** If `ownsStaging` is false, `remove` preserves staging directories, so another process can take over the run. */
  constructor(
    readonly path = join(tmpdir(), `${getHostPrefix()}${process.pid}-${createRandomId()}`),
    private readonly ownsStaging = true,
  ) {}

  resolvePath(name: string): string {
    if (!this.isCreated)
      runFileOperation(`create a temporary directory in ${dirname(this.path)}`, () => this.createDirectory());
    this.isCreated = true;
    return join(this.path, name);
  }

  /** Creates a hidden directory on the same file system as `target`, so that a rename can publish its files. */
  createStagingDirectory(target: string): string {
    let parent = dirname(target);
    while (!existsSync(parent) && parent !== dirname(parent)) parent = dirname(parent);
    const stagingDirectory = join(parent, `${STAGING_PREFIX}${createRandomId()}`);
    runFileOperation(`write ${target}`, () => {
      if (this.ownsStaging)
        appendFileSync(this.resolvePath(STAGING_LIST_FILE), `${JSON.stringify(stagingDirectory)}\n`);
      mkdirSync(stagingDirectory);
    });
    return stagingDirectory;
  }

  remove(): void {
    if (!isOwnedDirectory(this.path)) return;
    const listPath = join(this.path, STAGING_LIST_FILE);
    // Skip the last line: it is empty, or a partial write whose directory was never created.
    for (const line of existsSync(listPath) ? readFileSync(listPath, 'utf8').split('\n').slice(0, -1) : []) {
      const stagingDirectory = JSON.parse(line) as string;
      if (basename(stagingDirectory).startsWith(STAGING_PREFIX))
        rmSync(stagingDirectory, { recursive: true, force: true, maxRetries: 2 });
    }
    rmSync(this.path, { recursive: true, force: true });
  }

  private createDirectory(): void {
    if (!isOwnedDirectory(this.path)) mkdirSync(this.path, { mode: 0o700 });
  }
}

function isOwnedDirectory(path: string): boolean {
  const stats = lstatSync(path, { throwIfNoEntry: false });
  return stats?.isDirectory() === true && stats.uid === (process.getuid?.() ?? stats.uid);
}

export function isProcessAlive(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch (error) {
    return (error as NodeJS.ErrnoException).code !== 'ESRCH';
  }
}

export function removeOrphanedTempDirectories(): void {
  const prefix = getHostPrefix();
  for (const name of existsSync(tmpdir()) ? readdirSync(tmpdir()) : []) {
    if (!name.startsWith(prefix) || isProcessAlive(Number.parseInt(name.slice(prefix.length), 10))) continue;
    try {
      new TempDirectory(join(tmpdir(), name)).remove();
    } catch {
      // A failure to remove another run's files must not fail this run.
    }
  }
}
