/**
 * Runs a bundle in dist/ from bytecode cached by an earlier process. Bytecode is executable, so the cache file and
 * its directory must be writable only by the current user. On a cache miss, the bundle is compiled normally.
 */
import * as fs from 'node:fs';
import { homedir } from 'node:os';
import { basename, isAbsolute, join } from 'node:path';
import { cachedDataVersionTag, setFlagsFromString } from 'node:v8';
import { Script } from 'node:vm';

const MAX_FILES = 16;
const CHECKSUM_BYTES = 4;

/** V8 does not validate bytecode, and crashes if it is corrupt. */
function computeChecksum(bytecode: Buffer): Buffer {
  const checksum = Buffer.alloc(CHECKSUM_BYTES);
  checksum.writeUInt32LE(process.getBuiltinModule('node:zlib').crc32(bytecode));
  return checksum;
}

const isPrivate = ({ uid, mode }: fs.Stats) => !process.getuid || (uid === process.getuid() && (mode & 0o022) === 0);

/** V8 validates only the source length, so the file name also encodes the bundle's path, inode, size and ctime. */
function getCacheLocation(bundlePath: string): { directory: string; prefix: string; file: string } | undefined {
  const { XDG_CACHE_HOME: cacheHome = '', NODE_DISABLE_COMPILE_CACHE: isDisabled } = process.env;
  if (isDisabled) return undefined;
  const directory = join(isAbsolute(cacheHome) ? cacheHome : join(homedir(), '.cache'), 'millrace');
  const pathHash = [...bundlePath].reduce(
    (hash, character) => (Math.imul(hash, 31) + character.charCodeAt(0)) >>> 0,
    0,
  );
  const prefix = `${basename(bundlePath)}-${pathHash}-${process.version}-${process.arch}-${cachedDataVersionTag()}-`;
  const { ino, size, ctimeMs } = fs.statSync(bundlePath);
  return { directory, prefix, file: join(directory, `${prefix}${ino}-${size}-${ctimeMs}.bytecode`) };
}

/** A `vm.Script` has no dynamic `import()`, so the build rewrites those calls to `importModule`. */
const compileBundle = (bundlePath: string, cachedData?: Buffer) =>
  new Script(`(function (require, __filename, importModule) {${fs.readFileSync(bundlePath, 'utf8')}\n})`, {
    filename: bundlePath,
    cachedData,
  });

function readBytecode(bundlePath: string): Buffer | undefined {
  let fileDescriptor: number | undefined;
  try {
    const location = getCacheLocation(bundlePath);
    if (!location || !isPrivate(fs.statSync(location.directory))) return undefined;
    fileDescriptor = fs.openSync(location.file, fs.constants.O_RDONLY | fs.constants.O_NOFOLLOW);
    if (!isPrivate(fs.fstatSync(fileDescriptor))) return undefined;
    const bytes = fs.readFileSync(fileDescriptor);
    const bytecode = bytes.subarray(0, -CHECKSUM_BYTES);
    if (computeChecksum(bytecode).equals(bytes.subarray(-CHECKSUM_BYTES))) return bytecode;
    // Delete the corrupt file so that the next process regenerates it.
    fs.rmSync(location.file);
    return undefined;
  } catch {
    return undefined;
  } finally {
    if (fileDescriptor !== undefined) fs.closeSync(fileDescriptor);
  }
}

function evictCacheFiles(directory: string, prefix: string): void {
  const files = fs
    .readdirSync(directory)
    .filter((name) => name.includes('.bytecode'))
    .map((name) => ({ name, modifiedMs: fs.statSync(join(directory, name), { throwIfNoEntry: false })?.mtimeMs ?? 0 }))
    .sort((a, b) => b.modifiedMs - a.modifiedMs);
  for (const [index, { name }] of files.entries())
    if (index >= MAX_FILES || (name.startsWith(prefix) && name.endsWith('.bytecode')))
      fs.rmSync(join(directory, name), { force: true });
}

/** Compiles the bundle eagerly and caches its bytecode. Sets a process-wide V8 flag, so no other thread may run. */
export function cacheBytecode(bundlePath: string): void {
  try {
    const location = getCacheLocation(bundlePath);
    if (!location || fs.existsSync(location.file)) return;
    fs.mkdirSync(location.directory, { recursive: true, mode: 0o700 });
    if (!isPrivate(fs.statSync(location.directory))) return;
    // Evict before compiling, because a process killed during compilation leaves its temporary file.
    evictCacheFiles(location.directory, location.prefix);
    // Create the file first, so that an unwritable directory fails before the compilation.
    const tempFile = `${location.file}.${process.pid}-${Date.now()}`;
    fs.writeFileSync(tempFile, '', { flag: 'wx', mode: 0o600 });
    try {
      const bytecode = compileBundleEagerly(bundlePath).createCachedData();
      fs.writeFileSync(tempFile, Buffer.concat([bytecode, computeChecksum(bytecode)]));
      if (getCacheLocation(bundlePath)?.file === location.file) fs.renameSync(tempFile, location.file);
    } finally {
      fs.rmSync(tempFile, { force: true });
    }
  } catch {
    // Ignore cache write errors: they only slow down the next startup.
  }
}

function compileBundleEagerly(bundlePath: string): Script {
  setFlagsFromString('--no-lazy');
  try {
    return compileBundle(bundlePath);
  } finally {
    setFlagsFromString('--lazy');
  }
}

export function runBundle(bundlePath: string, requireModule: NodeJS.Require): void {
  const importModule = (name: string) => import(name);
  compileBundle(bundlePath, readBytecode(bundlePath)).runInThisContext()(requireModule, bundlePath, importModule);
}
