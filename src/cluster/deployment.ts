/** The format of a deployed job: a zip of one module and its manifest. Entry names are never used as file paths. */
import { createHash } from 'node:crypto';
import { mkdirSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { strFromU8, strToU8, unzipSync, zipSync } from 'fflate';
import { getErrorMessage, inspectValue, isMillraceError, MillraceError } from '../base/errors/errors.ts';
import { runFileOperation } from '../base/errors/file-error.ts';
import { formatBytes, formatCount, MB } from '../base/settings/units.ts';
import { buildPortableBundle } from './portable-bundle.ts';

export const MAX_BUNDLE_BYTES = 16 * MB;
export const MAX_UNPACKED_BYTES = 64 * MB;

const FORMAT_VERSION = 1;
const MODULE_FILE = 'job.mjs';
const MANIFEST_FILE = 'manifest.json';
/** A zip stores local time, so a local `Date` produces the same bytes in every time zone. */
const FIXED_TIME = new Date(2000, 0, 1);

export interface Manifest {
  format: number;
  /** The base name of the job file, for messages. */
  file: string;
  /** The SHA-256 digest of the module. */
  sha256: string;
}

export const computeBundleDigest = (bytes: Uint8Array): string => createHash('sha256').update(bytes).digest('hex');

function checkSize(sizeBytes: number, limitBytes: number, form: string): void {
  if (sizeBytes <= limitBytes) return;
  throw new MillraceError(
    'TOO_LARGE',
    `The job's bundle is ${formatCount(sizeBytes)} bytes, which exceeds the limit of ${formatBytes(limitBytes)} when ${form}.`,
    {
      hint: 'Read large data from a file or S3 instead of importing it.',
    },
  );
}

export async function packJob(file: string, onNotice?: (line: string) => void): Promise<Uint8Array> {
  const { code, notices } = await buildPortableBundle(file);
  for (const line of notices) onNotice?.(line);
  const module = strToU8(code);
  const manifest: Manifest = { format: FORMAT_VERSION, file: basename(file), sha256: computeBundleDigest(module) };
  checkSize(module.length, MAX_UNPACKED_BYTES, 'unpacked');
  const zip = zipSync(
    { [MANIFEST_FILE]: strToU8(JSON.stringify(manifest)), [MODULE_FILE]: module },
    { mtime: FIXED_TIME },
  );
  checkSize(zip.length, MAX_BUNDLE_BYTES, 'packed');
  return zip;
}

function openBundle(zip: Uint8Array): { manifest: Manifest; module: Uint8Array } {
  checkSize(zip.length, MAX_BUNDLE_BYTES, 'packed');
  const missingFiles = new Set([MANIFEST_FILE, MODULE_FILE]);
  try {
    const files = unzipSync(zip, {
      filter({ name, originalSize }) {
        if (!missingFiles.delete(name))
          throw new Error(
            `the zip contains an unexpected file, ${inspectValue(name)}, expected only ${MANIFEST_FILE} and ${MODULE_FILE}`,
          );
        checkSize(originalSize, MAX_UNPACKED_BYTES, 'unpacked');
        return true;
      },
    });
    if (missingFiles.size > 0) throw new Error(`the zip is missing ${[...missingFiles].join(' and ')}`);
    const manifest: Manifest = JSON.parse(strFromU8(files[MANIFEST_FILE]));
    if (manifest.format !== FORMAT_VERSION)
      throw new Error(`the manifest format is ${inspectValue(manifest.format)}, expected ${FORMAT_VERSION}`);
    if (typeof manifest.file !== 'string')
      throw new Error(`the manifest's file is ${inspectValue(manifest.file)}, expected a string`);
    const digest = computeBundleDigest(files[MODULE_FILE]);
    if (manifest.sha256 !== digest)
      throw new Error(
        `the manifest's sha256 does not match ${MODULE_FILE}: ${inspectValue(manifest.sha256)}, expected '${digest}'`,
      );
    return { manifest, module: files[MODULE_FILE] };
  } catch (error) {
    if (isMillraceError(error)) throw error;
    throw new MillraceError('BAD_JOB', `The job's bundle cannot be read: ${getErrorMessage(error)}.`, {
      hint: 'Deploy the job with "millrace deploy", using the same Millrace version as the server.',
    });
  }
}

/** Writes `job.mjs` to `directory`. Writes nothing if `zip` is invalid. */
export function unpackJob(zip: Uint8Array, directory: string): Manifest {
  const { manifest, module } = openBundle(zip);
  runFileOperation(`write to ${directory}`, () => {
    mkdirSync(directory, { recursive: true });
    writeFileSync(join(directory, MODULE_FILE), module);
  });
  return manifest;
}
