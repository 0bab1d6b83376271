"""The MySQL and MariaDB output."""
