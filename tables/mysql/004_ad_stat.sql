-- The key takes up to 3,063 of the 3,072 bytes that InnoDB allows.
CREATE TABLE ad_stat (
    `date` DATE NOT NULL,
    province VARCHAR(255) NOT NULL,
    city VARCHAR(255) NOT NULL,
    ad_id VARCHAR(255) NOT NULL,
    click_count BIGINT NOT NULL,
    invalid_count BIGINT NOT NULL,
    PRIMARY KEY (`date`, ad_id, province, city)
) $options COMMENT='adflow 004'
