/** The S3 `FileSystem`. A directory is a key prefix that ends with a slash. */
import type { ListMultipartUploadsRequest } from '@aws-sdk/client-s3';
import { MB } from '../base/settings/units.ts';
import type { FileSystem, StoredFile } from './file-system.ts';
import { callS3, getHttpStatus, parseS3Url } from './s3-client.ts';
import { S3OpenFile } from './s3-read.ts';
import { abortUpload, completeUpload, S3Writer, startUpload } from './s3-write.ts';

/** S3 copies up to 5GB per request, but a service that is idle during such a copy would hit the socket timeout. */
const COPY_PART_BYTES = 128 * MB;
const MAX_PARTS = 10_000;
const DELETE_BATCH_SIZE = 1000;

const toDirectoryPrefix = (path: string) => `${path.replace(/\/+$/, '')}/`;
/** Decodes a URL-encoded key. Services encode a space as either `+` or `%20`. */
const decodeKey = (key: string, encoding?: string) => (encoding ? decodeURIComponent(key.replaceAll('+', ' ')) : key);

/** Yields pages of the objects whose URL starts with `prefix`. */
export async function* listObjectPages(prefix: string, MaxKeys?: number): AsyncGenerator<StoredFile[]> {
  const { Bucket, Key: Prefix } = parseS3Url(prefix);
  let ContinuationToken: string | undefined;
  do {
    const request = { Bucket, Prefix, ContinuationToken, MaxKeys, EncodingType: 'url' as const };
    const page = await callS3(`list ${prefix.replace(/\/$/, '')}`, (s3) => s3.listObjectsV2(request));
    yield (page.Contents ?? []).map(({ Key = '', Size = 0, LastModified, ETag }) => ({
      path: `s3://${Bucket}/${decodeKey(Key, page.EncodingType)}`,
      size: Size,
      modifiedMs: Number(LastModified),
      tag: ETag,
    }));
    ContinuationToken = page.IsTruncated ? page.NextContinuationToken : undefined;
  } while (ContinuationToken);
}

async function statObject(path: string): Promise<StoredFile | undefined> {
  const location = parseS3Url(path);
  if (location.Key === '' || path.endsWith('/')) return undefined;
  return callS3(`read ${path}`, async (s3) => {
    try {
      const { ContentLength = 0, LastModified, ETag, ContentType } = await s3.headObject(location);
      // Some services also answer HEAD successfully for a directory.
      if (ContentLength === 0 && /directory$/.test(ContentType ?? '')) return undefined;
      return { path, size: ContentLength, modifiedMs: Number(LastModified), tag: ETag };
    } catch (error) {
      if (getHttpStatus(error) === 404) return undefined;
      // A HEAD response has no body, so send a GET to obtain the error code.
      if (getHttpStatus(error) === 400 || getHttpStatus(error) === 403)
        await s3.getObject({ ...location, Range: 'bytes=0-0' });
      throw error;
    }
  });
}

async function copyObject({ path, size }: StoredFile, to: string): Promise<void> {
  const { Bucket, Key } = parseS3Url(path);
  const request = { ...parseS3Url(to), CopySource: `${Bucket}/${Key.split('/').map(encodeURIComponent).join('/')}` };
  if (size <= COPY_PART_BYTES) return void (await callS3(`write ${to}`, (s3) => s3.copyObject(request)));
  const upload = await startUpload(to);
  const partBytes = Math.max(COPY_PART_BYTES, Math.ceil(size / MAX_PARTS));
  const tags: string[] = [];
  try {
    for (let offset = 0; offset < size; offset += partBytes) {
      const CopySourceRange = `bytes=${offset}-${Math.min(size, offset + partBytes) - 1}`;
      const part = { ...request, UploadId: upload.handle, PartNumber: tags.length + 1, CopySourceRange };
      tags.push((await callS3(`write ${to}`, (s3) => s3.uploadPartCopy(part))).CopyPartResult?.ETag as string);
    }
    await completeUpload({ ...upload, tags });
  } catch (error) {
    // The upload is outside the staging directory, so no other cleanup would remove its parts.
    await abortUpload(upload).catch(() => {});
    throw error;
  }
}

async function abortUploads(path: string): Promise<void> {
  const { Bucket, Key: Prefix } = parseS3Url(path);
  let markers: { KeyMarker?: string; UploadIdMarker?: string } | undefined = {};
  while (markers) {
    const request: ListMultipartUploadsRequest = { Bucket, Prefix, ...markers };
    const page = await callS3(`remove ${path}`, (s3) => s3.listMultipartUploads(request));
    for (const { Key, UploadId } of page.Uploads ?? []) {
      const uploadPath = `s3://${Bucket}/${Key}`;
      if (uploadPath === path || uploadPath.startsWith(toDirectoryPrefix(path)))
        await abortUpload({ path: uploadPath, handle: UploadId as string });
    }
    markers = page.IsTruncated ? { KeyMarker: page.NextKeyMarker, UploadIdMarker: page.NextUploadIdMarker } : undefined;
  }
}

const removeObject = (path: string) => callS3(`remove ${path}`, (s3) => s3.deleteObject(parseS3Url(path)));

async function removePath(path: string): Promise<void> {
  const { Bucket } = parseS3Url(path);
  await abortUploads(path);
  if (await statObject(path)) await removeObject(path);
  for await (const page of listObjectPages(toDirectoryPrefix(path), DELETE_BATCH_SIZE)) {
    if (page.length === 0) continue;
    const Objects = page.map((file) => ({ Key: parseS3Url(file.path).Key }));
    await callS3(`remove ${path}`, async (s3) => {
      const [failure] = (await s3.deleteObjects({ Bucket, Delete: { Objects, Quiet: true } })).Errors ?? [];
      if (failure) throw Object.assign(new Error(failure.Message), { name: failure.Code });
    });
  }
}

export const s3: FileSystem = {
  stat: statObject,
  async list(directory) {
    const files: StoredFile[] = [];
    // A key that ends with a slash is a directory marker, not a file.
    for await (const page of listObjectPages(toDirectoryPrefix(directory)))
      files.push(...page.filter(({ path }) => !path.endsWith('/')));
    return files;
  },
  open: (file) => new S3OpenFile(file),
  create: (path) => new S3Writer(path),
  publish: completeUpload,
  discard: abortUpload,
  async move(from, to) {
    await copyObject(from, to);
    await removeObject(from.path);
  },
  remove: removePath,
};
