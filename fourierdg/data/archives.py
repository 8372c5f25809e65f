"""Extraction of zip and tar archives, which never writes outside the target directory."""

import gzip
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from fourierdg.data.cache import get_file_signature, get_or_create_directory
from fourierdg.errors import CorruptFileError, InputError, summarize_error
from fourierdg.files import data_home, hash_json
from fourierdg.validation import raise_if_any


def _check_members(archive: Path, directory: Path, sizes: dict[str, int]) -> None:
    paths = [PurePosixPath(name.replace("\\", "/")) for name in sizes]
    unsafe = [path for path in paths if path.is_absolute() or ".." in path.parts]
    raise_if_any(f"{archive} would write outside its directory", unsafe)
    required = sum(sizes.values()) / 2**30
    free = shutil.disk_usage(directory).free / 2**30
    if required > free:
        raise InputError(f"{archive} extracts to {required:.1f} GiB, and {directory.parent} has {free:.1f} GiB free")


def _extract_tar(archive: Path, directory: Path) -> None:
    with tarfile.open(archive) as tar:
        _check_members(archive, directory, {member.name: member.size for member in tar})
        # tarfile accepts a file that is truncated between two members, and stops before the compression's checksum.
        assert tar.fileobj is not None
        tar.fileobj.seek(tar.offset)
        if not tar.fileobj.read(1 << 24).startswith(bytes(512)):
            raise EOFError("it is truncated")
        tar.extractall(directory, filter="data")


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    """The name as UTF-8, which many tools write without setting its flag, and with PowerShell's backslashes as `/`."""
    name = member.filename
    if not member.flag_bits & 0x800:
        try:
            name = member.orig_filename.encode("cp437").decode("utf-8")
        except UnicodeDecodeError:
            if not member.is_dir():  # `shutil.make_archive` writes directories in cp437, and files in UTF-8
                raise
    return name.replace("\\", "/")


def _extract_zip(archive: Path, directory: Path) -> None:
    with zipfile.ZipFile(archive) as zip_file:
        for member in zip_file.infolist():
            member.filename = _decode_member_name(member)
        _check_members(archive, directory, {member.filename: member.file_size for member in zip_file.infolist()})
        links = {}
        for member in zip_file.infolist():
            path = Path(zip_file.extract(member, directory))
            if stat.S_ISLNK(member.external_attr >> 16):  # zipfile extracts a link as a file that contains its target
                links[path] = path.read_text(encoding="utf-8")
    for path, target in links.items():
        path.unlink()
        path.symlink_to(target)
    unsafe = [path.relative_to(directory) for path in links if not path.resolve().is_relative_to(directory.resolve())]
    raise_if_any(f"{archive} has links that lead outside its directory", unsafe)


def extract_archive(archive: Path, directory: Path) -> None:
    """Extract all of `archive`. Raise `CorruptFileError` if its bytes are invalid, and otherwise `InputError`."""
    try:
        if tarfile.is_tarfile(archive):
            _extract_tar(archive, directory)
        elif zipfile.is_zipfile(archive):
            _extract_zip(archive, directory)
        else:
            raise CorruptFileError(f"{archive} is not a complete zip or tar archive")
    except UnicodeDecodeError:
        raise InputError(f"{archive} has file names that are not UTF-8; extract it, and pass the directory") from None
    except (tarfile.ReadError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError) as error:
        raise CorruptFileError(f"{archive} can't be extracted: {summarize_error(error)}") from None
    except (tarfile.TarError, OSError, RuntimeError) as error:
        raise InputError(f"{archive} can't be extracted: {summarize_error(error)}") from None


def get_extracted_directory(archive: Path) -> Path:
    """The cached directory with the archive's contents. A changed archive is extracted again."""
    directory = data_home() / "unpacked" / hash_json(str(archive.resolve())) / hash_json(get_file_signature(archive))
    return get_or_create_directory(directory, lambda target: extract_archive(archive, target))
